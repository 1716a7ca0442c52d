"""Syncs a real model by laneway.torch and by gloo in turn, in the same processes, and checks every tensor.

    weights.py LANEWAY PROVIDER SUBSCRIBERS ordinary|pool

With `pool`, the models lie in Laneway's memory, and gloo broadcasts one flat tensor of the same size.
It prints each round's seconds, from the start of the publish or of the first broadcast until every model is filled,
and the copies of the model that were read from the source.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 7

MANIFEST = """
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata: {name: bench}
spec:
  roles:
    - {name: trainer, selector: {matchLabels: {app: trainer}}, replicas: 1}
    - name: server
      selector: {matchLabels: {app: server}}
      replicas: %s
      connectsTo: [{role: trainer}, {role: server}]
  fabric: {providers: [%s]}
"""


def member(directory: Path, subscribers: int, in_pool: bool) -> None:
    import torch
    import torch.distributed as dist
    import transformers

    import laneway
    from laneway._weights.pieces import Pieces
    from laneway.torch import Publisher, Subscriber, empty

    me = laneway.join("bench")
    is_source = me.role == "trainer"
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    for parameter in model.parameters() if in_pool else []:
        parameter.data = empty(me, *parameter.shape, dtype=parameter.dtype).copy_(parameter.data)
    tensors = [parameter.detach() for parameter in model.parameters()]
    for_gloo = [torch.cat([tensor.flatten() for tensor in tensors])] if in_pool else tensors
    rank = 0 if is_source else me.rank + 1
    dist.init_process_group("gloo", init_method=(directory / "gloo").as_uri(), rank=rank, world_size=subscribers + 1)
    weights = Publisher(me, model) if is_source else Subscriber(me, model, source="trainer")

    def gathered(value: object) -> list[Any]:
        values = [None] * (subscribers + 1)
        dist.all_gather_object(values, value)
        return values

    def timed(work: Callable[[], object], tensors: list[torch.Tensor]) -> float:
        if isinstance(weights, Publisher) and in_pool:
            weights.retract()
        for tensor in tensors:
            tensor.view(torch.int16).add_(1) if is_source else tensor.zero_()
        dist.barrier()
        start = time.monotonic()
        work()
        end = time.monotonic()
        dist.barrier()
        starts, ends, sums = zip(
            *gathered((start, end, [int(it.view(torch.int16).sum()) for it in tensors])), strict=True
        )
        if any(other != sums[0] for other in sums):
            raise SystemExit("a model is wrong")
        return float(max(ends) - starts[0])

    def by_gloo() -> None:
        for tensor in for_gloo:
            dist.broadcast(tensor, 0)

    def by_laneway() -> None:
        weights.publish(0, copy=not in_pool) if isinstance(weights, Publisher) else weights.pull(timeout=120)

    # Counts what this member reads from each export.
    read: dict[str, int] = {}
    advance = Pieces.advance

    def counting(self: Pieces, handle: bytes, available: int, timeout: float) -> None:
        before = self.filled
        advance(self, handle, available, timeout)
        read[handle.hex()] = read.get(handle.hex(), 0) + self.filled - before

    setattr(Pieces, advance.__name__, counting)
    rounds: dict[str, list[float]] = {"laneway": [], "gloo": [], "copies": []}
    for _ in range(ROUNDS + 1):
        rounds["gloo"].append(timed(by_gloo, for_gloo))
        rounds["laneway"].append(timed(by_laneway, tensors))
        sent = sum(counts.get(weights._offer["handle"], 0) for counts in gathered(read))
        rounds["copies"].append(sent / sum(tensor.nbytes for tensor in tensors))
    if is_source:
        # The first round of each warms it.
        (directory / "rounds.json").write_text(json.dumps({name: values[1:] for name, values in rounds.items()}))
    dist.barrier()
    weights.close()
    dist.destroy_process_group()


def main(program: str, provider: str, subscribers: str, memory: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        manifest = Path(name, "job.yaml")
        manifest.write_text(MANIFEST % (subscribers, provider))
        command = shlex.join([sys.executable, __file__, "member", name, subscribers, memory])
        nodes = ["--nodes", "1"] if provider == "Local" else []
        # The benchmarks' network namespace has no way out, so "make bench" has downloaded the model.
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        run = [program, "run", "-f", str(manifest), *nodes, f"trainer={command}", f"server={command}"]
        subprocess.run(run, env=environment, stdout=sys.stderr, check=True)
        print(Path(name, "rounds.json").read_text())


if __name__ == "__main__":
    if sys.argv[1] == "member":
        member(Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "pool")
    else:
        main(*sys.argv[1:])
