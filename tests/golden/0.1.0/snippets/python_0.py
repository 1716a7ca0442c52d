import laneway

with laneway.join("embeddings") as me:  # socket=, local_rank=, near=, ready=False, timeout=
    if me.role == "ps":
        for batch in me.requests().batches(64):  # or one at a time: for request in me.requests()
            for request in batch:
                request.reply([request.body, b"!"])  # or request.fail(code, text)
    else:
        ps = me.peer("ps", 0)
        calls = [ps.call(1, b"%d" % number, timeout=10) for number in range(100)]
        done, pending = laneway.wait(calls, return_when=laneway.FIRST_COMPLETED)
        assert calls[7].result() == b"7!"
