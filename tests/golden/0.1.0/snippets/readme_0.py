import laneway

with laneway.join("embeddings") as me:
    if me.role == "ps":
        for request in me.requests():
            request.reply(request.body.upper())
    else:
        print(me.peer("ps", 0).call(1, b"hello").result())  # or await it
