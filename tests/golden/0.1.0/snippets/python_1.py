import asyncio

import laneway


async def main(me):
    if me.role == "ps":
        async for request in me.requests():
            await request.peer.send(7, request.body)
            request.reply(b"sent")
    else:
        ps = await asyncio.to_thread(me.peer, "ps", 0)
        reply, message = await asyncio.gather(ps.call(1, b"ping"), me.recv(7, peer=ps))
        assert (reply, message.body) == (b"sent", b"ping")


with laneway.join("embeddings") as me:
    asyncio.run(main(me))
