"""PyTorch on the CPU. `make test-torch` runs these."""

import gc
import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import laneway
import push_weights
from rig import echo

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("default")]


@pytest.fixture
def torch():
    return importlib.import_module("torch")


def test_a_tensor_is_the_buffers_own_bytes_and_keeps_them_after_close(torch, ps, trainer, to_ps):
    with ps.alloc(4096) as buffer:
        tensor = torch.frombuffer(buffer, dtype=torch.float32)
    del buffer
    gc.collect()
    with ps.export(tensor.numpy(), writable=True) as export:
        ranges = torch.tensor([[0, 2048, 2048], [2048, 0, 2048]])
        trainer.write_many(export.handle, torch.arange(1024.0).numpy(), ranges).result()
    ps.alloc(4096)[:] = bytes(4096)
    assert torch.equal(tensor, torch.arange(1024.0).roll(512))


def test_a_cpu_tensor_is_refused_with_the_remedy(torch, trainer, to_ps):
    with pytest.raises(TypeError, match=r"tensor\.numpy\(\)"):
        to_ps.call(0, torch.zeros(4))
    with pytest.raises(TypeError, match="alloc"):
        trainer.register(torch.zeros(4))


def test_a_models_state_dict_arrives_whole(torch, ps, trainer, to_ps):
    trained, served = (torch.nn.Sequential(torch.nn.Linear(33, 7), torch.nn.BatchNorm1d(7)) for _ in range(2))
    trained(torch.randn(5, 33))
    with ThreadPoolExecutor() as pool:
        pushed = pool.submit(push_weights.push, trainer, [to_ps], trained.state_dict())
        weights = push_weights.load(ps, next(ps.requests()))
        pushed.result()
    served.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    sample = torch.randn(2, 33)
    assert torch.equal(served.eval()(sample), trained.eval()(sample))


def test_data_loader_workers_get_forked_and_leave_the_parent_unharmed(torch, ps, trainer, to_ps):
    echo(ps)
    rows = torch.frombuffer(trainer.alloc(4 * 64), dtype=torch.int32).copy_(torch.arange(64))

    def loader(fetch):
        methods = {"__len__": lambda _: 64, "__getitem__": lambda _, index: fetch(index)}
        dataset = type("Rows", (torch.utils.data.Dataset,), methods)()
        return torch.utils.data.DataLoader(dataset, batch_size=8, num_workers=2, multiprocessing_context="fork")

    for _ in range(3):
        replies = [to_ps.call(0, batch.numpy()).result() for batch in loader(lambda index: rows[index].item())]
        assert b"".join(replies) == torch.arange(64).numpy().tobytes()
        with pytest.raises(laneway.Forked):
            next(iter(loader(lambda _: to_ps.call(0, b"").result())))
    assert to_ps.call(0, b"unharmed").result() == b"unharmed"
