"""GPU memory on a real GPU, with PyTorch and CuPy. No RDMA device is needed: bytes move only by staging."""

import gc
import mmap
import os
import weakref

import pytest

import laneway
from laneway import _native
from rig import MANIFEST, PATIENCE, ROOT, Dev, succeed, until

pytestmark = pytest.mark.gpu

MIB = 1 << 20


@pytest.fixture
def dev(tmp_path):
    """Verbs is listed so that a dma-buf is taken, but Tcp comes first, so the machine's devices play no part."""
    with Dev(tmp_path, MANIFEST.replace("[Verbs, Tcp]", "[Tcp, Verbs]")) as dev:
        yield dev


@pytest.fixture
def torch():
    import torch

    return torch


def assert_exported(tensor, address, size):
    fd, start, length = _native.dma_buf_of(tensor)
    with open(fd, "rb", buffering=0) as file:
        assert os.readlink(f"/proc/self/fd/{fd}").startswith("/dmabuf:")
        assert (start, length) == (address % mmap.PAGESIZE, size)
        assert 0 <= file.seek(0, os.SEEK_END) - start - size < mmap.PAGESIZE


@pytest.mark.parametrize("dtype", ["uint8", "bool", "float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_tensor_of_any_dtype_gives_a_dma_buf_of_its_pages(torch, dtype):
    tensor = torch.empty(3 * MIB, dtype=getattr(torch, dtype), device="cuda")[4099:-77]
    assert_exported(tensor, tensor.data_ptr(), tensor.nbytes)


def test_a_parameter_and_a_cupy_array_give_one_too(torch):
    import cupy

    weight, array = torch.nn.Linear(100, 100, device="cuda").weight, cupy.zeros(1000)
    assert_exported(weight, weight.data_ptr(), 40_000)
    assert_exported(array, array.data.ptr, 8000)


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_a_pool_of_5_gib_gives_one_with_each_of_pytorchs_allocators(dev, monkeypatch, allocator):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    code = "import torch; print(len(me.register(torch.empty(5 << 30, dtype=torch.uint8, device='cuda'))))"
    assert succeed(dev.script("ps-0", code)) == f"{5 << 30}\n"


def test_the_work_that_produces_a_tensor_is_waited_for_on_any_stream(torch, ps):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        tensor = torch.ones(8192, 8192, device="cuda")
        for _ in range(20):
            tensor = tensor @ tensor
    assert not stream.query()
    ps.register(tensor)
    assert stream.query()


def test_what_cannot_be_registered_names_the_cause(torch, ps):
    import cupy

    square = torch.zeros(4, 4, device="cuda")
    for tensor, error, words in [
        (square.T, ValueError, "not contiguous"),
        (square.to_sparse(), ValueError, "not dense"),
        (torch.zeros(9).pin_memory(), TypeError, "needs no registering"),
        (cupy.ndarray(9, "u1", cupy.cuda.malloc_managed(9)), laneway.Unsupported, "managed"),
    ]:
        with pytest.raises(error, match=words):
            ps.register(tensor)


def test_the_agent_takes_the_dma_buf_and_its_tensor_lives_while_it_is_lent(torch, ps, trainer):
    tensor = torch.zeros(MIB, dtype=torch.float8_e4m3fn, device="cuda")
    alive, export = weakref.ref(tensor), ps.export(ps.register(tensor), writable=True)
    del tensor
    with pytest.raises(laneway.Unsupported, match="cannot reach ps-0's dma-buf"):
        trainer.write(export.handle, b"these lanes are Tcp").result()
    gc.collect()
    assert alive() is not None
    export.revoke().result()
    until(lambda: ps.peers("trainer") and alive() is None)


def test_a_member_joins_near_its_gpu(torch, dev):
    properties = torch.cuda.get_device_properties(0)
    address = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
    assert _native.pci_address("cuda:0") == address
    assert dev.join("ps-0", near=torch.device("cuda:0")).role == "ps"


@pytest.mark.parametrize("providers", ["[Tcp]", "[Local]", "[Tcp, Verbs]"])
def test_staging_carries_tensors_between_gpus_and_the_host(torch, tmp_path, providers):
    """With Verbs listed each tensor also has a dma-buf, which the Tcp lanes turn out not to reach."""
    nodes = "1" if providers == "[Local]" else "2"
    with Dev(tmp_path, MANIFEST.replace("[Verbs, Tcp]", providers), "--nodes", nodes) as dev:
        ps, trainer = dev.join("ps-0"), dev.join("trainer-0")
        shapes = [(64 * MIB,), (0, 3), (7,), (1000, 1001)]
        theirs = [torch.randn(shape, device="cuda").bfloat16() for shape in shapes]
        ours = [torch.zeros_like(tensor) for tensor in theirs]
        export = ps.export([ps.register(tensor, staging=True) for tensor in theirs], writable=True)
        trainer.read(export.handle, [trainer.register(tensor, staging=True) for tensor in ours]).result()
        assert all(map(torch.equal, theirs, ours))

        pages = torch.randn(4096, 8192).bfloat16().pin_memory()
        order = torch.randperm(4096)
        ranges = torch.stack([order, torch.arange(4096), torch.ones_like(order)], 1) * 16384
        trainer.write_many(export.handle, pages, ranges, notify=(1, b""))
        ps.recv(1).result()
        assert torch.equal(theirs[0].view(-1, 8192)[order].cpu(), pages)


@pytest.mark.parametrize(("copy", "atomic"), [(True, False), (False, False), (True, True)])
def test_a_model_on_the_gpu_is_synced_and_relayed(torch, tmp_path, copy, atomic):
    from laneway.torch import Publisher, Subscriber

    def model():
        layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6)))
        layers[5].weight = layers[0].weight
        return layers.to("cuda", torch.bfloat16)

    trained, first, second = model(), model(), model()
    with Dev(tmp_path, (ROOT / "examples/python/sync_weights.yaml").read_text()) as dev:
        publisher = dev.enter_context(Publisher(dev.join("trainer-0", "sync-weights"), trained))
        subscribers = [
            dev.enter_context(Subscriber(dev.join(f"server-{rank}", "sync-weights"), it, "trainer", atomic=atomic))
            for rank, it in enumerate([first, second])
        ]
        for step in range(2):
            publisher.retract()
            for parameter in trained.parameters():
                parameter.detach().mul_(1.5)
            publisher.publish(step, copy=copy)
            assert [subscriber.pull(PATIENCE) for subscriber in subscribers] == [step, step]
            ones = torch.ones(2048, device="cuda", dtype=torch.bfloat16)
            assert torch.equal(first(ones), trained(ones))
            assert torch.equal(second(ones), trained(ones))


def test_staging_goes_on_while_the_program_captures_a_graph_and_does_not_spoil_that(torch, ps, trainer):
    served, counter = torch.ones(8 * MIB, dtype=torch.uint8, device="cuda"), torch.zeros(1, device="cuda")
    export, graph, copy = ps.export(ps.register(served, staging=True)), torch.cuda.CUDAGraph(), bytearray(8 * MIB)
    with torch.cuda.graph(graph):
        counter += 1
        trainer.read(export.handle, copy).result()
    graph.replay()
    assert (counter.item(), copy.count(1)) == (1, 8 * MIB)
