import numpy as np

import laneway

with laneway.join("embeddings") as me:
    pages = np.frombuffer(me.alloc(4 * 4096), np.uint8).reshape(4, 4096)  # or torch.frombuffer
    if me.role == "ps":
        with me.export(pages, writable=True) as export:  # to=, ttl=
            me.peer("trainer", 0).send(1, export.handle)
            me.recv(2).result()  # the write's notify
        assert (pages[3] == 9).all()
    else:
        pages[:] = 9
        ranges = np.array([[3, 0, 1], [1, 2, 1]]) * 4096  # remote offset, local offset, length
        me.write_many(me.recv(1).result().body, pages, ranges, notify=(2, b"")).result()
