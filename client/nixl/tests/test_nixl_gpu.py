"""VRAM on a real GPU. No RDMA device is needed: bytes move only by staging."""

import pytest

from nixl_rig import Job, NixlError

pytestmark = pytest.mark.gpu

LAYERS, BLOCKS, BLOCK = 8, 512, 16 << 10


def make_cache(agents, seed):
    """Before the agent is made, as vLLM does it, so that the process has a current GPU."""
    import torch

    generator = torch.Generator("cuda").manual_seed(seed)
    shape = (BLOCKS, BLOCK // 2)
    agents["cache"] = [torch.randn(shape, device="cuda", generator=generator).bfloat16() for _ in range(LAYERS)]
    torch.cuda.synchronize()
    return [layer.data_ptr() for layer in agents["cache"]]


def block_sums(agents):
    import torch

    return [layer.view(torch.int16).sum(1).tolist() for layer in agents["cache"]]


def start(job, role, seed, **variables):
    process = job.process(role, **variables)
    addresses = process.run(make_cache, seed)
    agent = process.agent(role)
    return agent, [agent.register_at(address, BLOCKS * BLOCK, "VRAM") for address in addresses]


@pytest.mark.parametrize("providers", ["[Tcp]", "[Tcp, Verbs]"])
@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_a_kv_cache_moves_between_gpu_processes_by_staging(tmp_path, providers, operation):
    with Job(tmp_path, providers) as job:
        prefill, theirs = start(job, "prefill", 1, LANEWAY_STAGING="1")
        decode, ours = start(job, "decode", 2, LANEWAY_STAGING="1")
        source, destination = (prefill, decode) if operation == "READ" else (decode, prefill)
        expected = [layer[::-1] for layer in source.process.run(block_sums)]
        decode.load(prefill)
        blocks = [
            (here + block * BLOCK, there + (BLOCKS - 1 - block) * BLOCK, BLOCK)
            for here, there in zip(ours, theirs, strict=True)
            for block in range(BLOCKS)
        ]
        decode.move(operation, "prefill", blocks, b"moved", ("VRAM", "VRAM"))
        assert prefill.notifications(1) == {"decode": [b"moved"]}
        assert destination.process.run(block_sums) == expected
        for agent in decode, prefill:
            agent.process.exit()


def test_without_staging_its_dma_buf_is_registered_and_tcp_says_that_it_cannot_reach_that(tmp_path):
    with Job(tmp_path, "[Tcp, Verbs]") as job:
        (prefill, theirs), (decode, ours) = start(job, "prefill", 1), start(job, "decode", 2)
        decode.load(prefill)
        with pytest.raises(NixlError, match="NOT_SUPPORTED"):
            decode.move("READ", "prefill", [(ours[0], theirs[0], BLOCK)], b"", ("VRAM", "VRAM"))
        assert "LANEWAY_STAGING=1" in decode.process.lines()[-1]
