import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import laneway
from rig import SHORT, echo, until


def test_one_loop_serves_and_calls(ps, trainer, to_ps):
    async def serve():
        async for batch in ps.requests().batches(4):
            for request in batch:
                request.reply(request.body)

    async def main():
        servers = asyncio.gather(serve(), serve())
        bodies = [b"%d" % number for number in range(1000)]
        assert await asyncio.gather(*(to_ps.call(0, body) for body in bodies)) == bodies
        events = trainer.events()
        await ps.drain()
        await servers
        ps.close()
        async for event in events:
            if event.kind == "gone":
                trainer.close()

    asyncio.run(main())


def test_several_loops_await_one_future(ps, trainer, to_ps):
    echo(ps)
    shared = trainer.recv(1)

    async def main():
        waiting = asyncio.ensure_future(shared)
        await to_ps.call(0, b"")
        await to_ps.send(2, b"")
        return (await waiting).body

    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(asyncio.run, main()) for _ in range(3)]
        laneway.wait([ps.recv(2) for _ in results])
        ps.peer("trainer", 0).send(1, b"all")
        assert [result.result() for result in results] == [b"all"] * 3


def test_a_cancelled_task_goes_on_only_when_its_buffer_is_free(dev, ps, trainer, to_ps):
    export, buffer = ps.export(ps.alloc(24 << 20)), trainer.alloc(24 << 20)
    trainer.read(export.handle, buffer).result()

    async def main():
        read = trainer.read(export.handle, buffer)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(read, SHORT)
        assert read.done()
        with pytest.raises(laneway.Cancelled):
            await read

    with dev.stopped_agent(0):
        asyncio.run(main())


def test_a_cancelled_task_is_told_when_its_buffer_stays_lent(dev, ps, trainer, to_ps):
    export = ps.export(ps.alloc(8))

    async def main():
        with pytest.raises(laneway.Unfenced):
            await asyncio.wait_for(trainer.read(export.handle, trainer.alloc(8)), SHORT)

    with dev.stopped_agent(1):
        asyncio.run(main())


def test_a_task_that_is_cancelled_just_as_its_message_comes_loses_none(ps, to_ps):
    async def main():
        receive = ps.recv(1)
        task = asyncio.ensure_future(receive)
        await asyncio.sleep(0)
        to_ps.send(1, b"kept")
        until(receive.done)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await ps.recv(1)).body == b"kept"

    asyncio.run(main())


def test_a_loop_that_only_waits_still_logs_the_librarys_warning(dev, ps, caplog):
    async def main():
        stuck = asyncio.ensure_future(ps.recv(2))
        sends = "[me.peer('ps', 0).send(1, bytes(2000)) for _ in range(1100)]; sys.stdin.read()"
        dev.script("trainer-0", sends)
        await asyncio.to_thread(until, lambda: "the sends of trainer-0 are waiting" in caplog.text)
        assert not stuck.done()

    asyncio.run(main())
