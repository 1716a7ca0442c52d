"""PyTorch on the CPU. `make test-torch` runs these."""

import gc
import importlib
import io

import pytest

import laneway
from rig import LOADERS, MANIFEST, PATIENCE, Dev, echo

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


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 1, 7), (700, 1000)])
def test_a_tensor_of_any_dtype_is_exported_and_filled(torch, ps, trainer, to_ps, dtype, shape):
    theirs = (100 * torch.rand(shape)).to(getattr(torch, dtype))
    ours = torch.zeros_like(theirs)
    with ps.export(theirs) as export:
        trainer.read(export.handle, ours).result()
    assert torch.equal(ours.flatten().view(torch.uint8), theirs.flatten().view(torch.uint8))


def test_a_parameter_is_filled_in_place_and_other_tensors_are_refused_with_advice_that_works(torch, ps, trainer, to_ps):
    square = torch.arange(16.0).view(4, 4)
    weight = torch.nn.Linear(4, 4).weight
    with pytest.raises(ValueError, match=r"pass tensor\.contiguous\(\)"):
        ps.export(square.T)
    with ps.export(square.T.contiguous()) as export:
        trainer.read(export.handle, weight).result()
    assert torch.equal(weight, square.T)
    for tensor, error, words in [
        (square.to("meta"), TypeError, "is on the device meta"),
        (square.to_sparse(), ValueError, "no dense tensor"),
        (square.to(torch.complex64).conj(), ValueError, "no dense tensor"),
        (square[0].expand(4, 4), ValueError, "not C-contiguous"),
    ]:
        with pytest.raises(error, match=words):
            ps.export(tensor)
    with pytest.raises(TypeError, match="needs no registering"):
        trainer.register(square)


def test_a_tensor_in_the_pool_needs_no_copy_and_is_saved_alone(torch, ps):
    from laneway.torch import empty

    small, large = empty(ps, 3, 5, dtype=torch.bfloat16).fill_(2), empty(ps, (1000, 1000))
    assert ps.export([small, large[1:], empty(ps, 0, 3)]).zero_copy
    file = io.BytesIO()
    torch.save(small, file)
    assert file.tell() < 4096
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), small)


def test_data_loader_workers_join_a_transport_of_their_own(torch, tmp_path):
    with Dev(tmp_path, f"{MANIFEST}---{LOADERS}") as dev:
        trainer, workers = dev.join("trainer-0", local_rank=1), {}
        echo(dev.join("ps-0", "loaders"))

        def join(_):
            workers["me"] = laneway.join("loaders", socket=dev.socket("trainer-0"), local_rank="any")

        def fetch(_, index):
            return int(workers["me"].peer("ps", 0).call(0, b"%d" % index).result()), workers["me"].rank

        rows = type("Rows", (torch.utils.data.Dataset,), {"__len__": lambda _: 16, "__getitem__": fetch})()
        loader = torch.utils.data.DataLoader(
            rows, 4, num_workers=2, worker_init_fn=join, multiprocessing_context="fork"
        )
        for _ in range(3):
            values, ranks = (torch.cat(column).tolist() for column in zip(*loader, strict=True))
            assert (values, len(set(ranks))) == (list(range(16)), 2)
        assert (trainer.rank, trainer.closed) == (1, False)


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


def test_a_state_dict_in_the_pool_is_synced_and_one_that_is_not_contiguous_is_by_the_advice_given(torch, ps, trainer):
    from laneway.torch import Publisher, Subscriber, empty

    trained = {"pooled": empty(ps, 300, 300).normal_(), "turned": torch.randn(3, 5).T, "none": torch.empty(0)}
    ours = {"pooled": empty(trainer, 300, 300), "turned": torch.zeros(3, 5).T, "none": torch.empty(0)}
    with Publisher(ps, trained) as publisher:
        with pytest.raises(ValueError, match=r"'turned' is not contiguous.*publish a snapshot"):
            publisher.publish(1, copy=False)
        publisher.publish(1)
        with Subscriber(trainer, ours, "ps") as subscriber, pytest.raises(ValueError, match="atomic=True"):
            subscriber.pull(PATIENCE)
        with Subscriber(trainer, ours, "ps", atomic=True) as subscriber:
            assert subscriber.pull(PATIENCE) == 1
        assert all(torch.equal(ours[name], trained[name]) for name in trained)

        del trained["turned"], ours["turned"]
        trained["pooled"].normal_()
        publisher.publish(2, copy=False)
        with Subscriber(trainer, ours, "ps") as subscriber:
            assert subscriber.pull(PATIENCE) == 2
        assert torch.equal(ours["pooled"], trained["pooled"])
