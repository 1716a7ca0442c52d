"""A real model's weights and KV cache. `make test-torch` runs these, and downloads the model."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import BIN, PATIENCE, ROOT, Dev, until

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("default")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = ROOT / "examples/python"
MANIFEST = (EXAMPLES / "sync_weights.yaml").read_text().replace("replicas: 3", "replicas: 4")
MANIFEST += f"  requestTimeout: {PATIENCE}s\n"

# It says when a pull is part of the way, and waits there.
DOOMED = f"""
import sys, torch, transformers, laneway, laneway.torch
from laneway._weights.pieces import Pieces

me = laneway.join("sync-weights")
model = transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.bfloat16)
if me.role == "trainer":
    with laneway.torch.Publisher(me, model) as publisher:
        publisher.publish(1)
        sys.stdin.read()

advance = Pieces.advance
def halting(self, *args, **options):
    if self.filled > self.size // 3:
        print("halted", flush=True)
        sys.stdin.read()
    advance(self, *args, **options)
Pieces.advance = halting
laneway.torch.Subscriber(me, model, source="trainer").pull()
"""


@pytest.fixture(scope="module")
def trained():
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def prompt():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(MODEL)("The capital of France is", return_tensors="pt").input_ids


def blank_like(model):
    import copy

    blank = copy.deepcopy(model)
    for parameter in blank.parameters():
        parameter.detach().zero_()
    return blank


def generate(model, prompt, **options):
    return model.generate(prompt, max_new_tokens=8, do_sample=False, **options).tolist()


def test_subscribers_generate_the_trainers_text_after_an_agent_a_relay_and_the_source_die(tmp_path, trained, prompt):
    from laneway.torch import Subscriber

    with Dev(tmp_path, MANIFEST) as dev, ThreadPoolExecutor() as pool:

        def subscribe(rank, **options):
            model = blank_like(trained)
            me = dev.join(f"server-{rank}", "sync-weights")
            return model, dev.enter_context(Subscriber(me, model, source="trainer", **options))

        source, relay = (dev.run(pod, sys.executable, "-c", DOOMED) for pod in ("trainer-0", "server-0"))
        first_model, first = subscribe(1)
        assert relay.stdout.readline() == "halted\n"
        until(lambda: first._siblings)
        pull = pool.submit(first.pull, PATIENCE)
        until(lambda: first._relay and first._relay.filled)
        dev.kill_agent(2)
        relay.kill()
        assert pull.result() == 1

        source.kill()
        until(lambda: first._source is None)
        models = [first_model]
        for rank, atomic in (2, False), (3, True):
            model, late = subscribe(rank, atomic=atomic)
            assert late.pull(PATIENCE) == 1
            models.append(model)
    expected = generate(trained, prompt)
    assert generate(blank_like(trained), prompt) != expected
    assert [generate(model, prompt) for model in models] == [expected] * 3


def test_a_kv_cache_that_moves_by_pages_gives_the_same_tokens(ps, trainer, to_ps, trained, prompt):
    import torch
    import transformers

    page_tokens, pool_pages = 2, 16
    prompt = prompt.repeat(1, 4)[:, :17]
    with torch.no_grad():
        cache = trained(prompt[:, :-1]).past_key_values
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    # As (page, token, head, dimension), one tensor for each layer's keys and values.
    prefill = [it[0].transpose(0, 1).unflatten(0, (-1, page_tokens)).contiguous() for it in tensors]
    decode = [torch.zeros(pool_pages, *it.shape[1:], dtype=it.dtype) for it in prefill]
    used = len(prefill[0])
    table = torch.randperm(pool_pages)[:used].tolist()
    rows = [(n * pool_pages + table[page], n * used + page, 1) for n in range(len(prefill)) for page in range(used)]

    with ps.export(decode, writable=True) as export:
        trainer.write_many(export.handle, prefill, torch.tensor(rows) * prefill[0][0].nbytes, notify=(1, b""))
        ps.recv(1).result()
    gathered = [pool[table].flatten(0, 1).transpose(0, 1)[None] for pool in decode]
    moved = transformers.DynamicCache()
    for layer in range(len(cache.layers)):
        moved.update(gathered[2 * layer], gathered[2 * layer + 1], layer)
    assert generate(trained, prompt, past_key_values=moved) == generate(trained, prompt, past_key_values=cache)


def test_the_examples_servers_end_with_the_trainers_model():
    roles = [f"{role}='{sys.executable}' sync_weights.py" for role in ("trainer", "server")]
    output = subprocess.check_output(
        [BIN / "laneway", "run", "-f", "sync_weights.yaml", *roles], cwd=EXAMPLES, text=True
    )
    last = [line.split(" | ")[1] for line in output.splitlines() if "step 30 " in line]
    assert len(last) == 4
    assert len(set(last)) == 1
