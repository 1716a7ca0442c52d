"""The examples, and the snippets in the docs: today's, and the unchanged copies of each release's."""

import importlib.util
import re
import sys

import numpy as np
import pytest

from rig import BIN, PATIENCE, RELEASES, ROOT, Dev, succeed

EXAMPLES = {"today": ROOT / "examples/python"} | {release.name: release / "examples" for release in RELEASES}
SNIPPETS = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if 'laneway.join("embeddings") as me' in code
} | {f"{release.name}-{file.stem}": file.read_text() for release in RELEASES for file in release.glob("snippets/*.py")}


@pytest.fixture(params=EXAMPLES)
def examples(request):
    return EXAMPLES[request.param]


@pytest.fixture
def train(examples):
    spec = importlib.util.spec_from_file_location("train", examples / "train.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def shards(tmp_path, examples):
    with Dev(tmp_path, (examples / "train.yaml").read_text()) as dev:
        for pod in "ps-0", "ps-1":
            dev.run(pod, BIN / "laneway-ps", "serve", "--transport", "train")
        yield dev


def test_training_lowers_the_loss(shards, examples):
    output = succeed(shards.run("trainer-0", sys.executable, examples / "train.py"))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < 0.7 * losses[0], output


def test_training_ends_with_the_table_of_a_local_run_though_every_agent_is_killed(shards, train):
    local = np.zeros((train.KEYS, train.DIM), np.float32)

    def start_locally(op, keys, rows=None):
        if op == train.PUT:
            local[keys] = rows
        elif op == train.UPDATE:
            np.subtract.at(local, keys, np.float32(train.RATE) * rows)
        return local[keys].copy

    table, started, kills = train.Table(shards.join("trainer-0", "train"), "items"), [], []

    def start_and_kill(op, keys, rows=None):
        wait = table.start(op, keys, rows)
        started.append(op)
        # An odd stride, so that both gets and updates are in flight.
        if len(started) % 49 == 0:
            kills.append(op)
            shards.kill_agent(len(kills) % 3)
        return wait

    assert train.train(start_and_kill).tobytes() == train.train(start_locally).tobytes()
    assert (kills.count(train.GET), kills.count(train.UPDATE)) == (6, 6)


def test_keys_go_to_the_shards_that_laneway_ps_gives_them(monkeypatch, train):
    monkeypatch.setattr(train, "SHARDS", 256)
    assert train.shard_of(np.zeros(1, np.uint64)) == [0xE2]


def test_every_server_gets_every_version_of_the_weights_that_the_first_release_pushes(tmp_path):
    examples = EXAMPLES["0.1.0"]
    with Dev(tmp_path, (examples / "push_weights.yaml").read_text()) as dev:
        servers = [dev.run(f"server-{rank}", sys.executable, examples / "push_weights.py") for rank in range(3)]
        pushed = succeed(dev.run("trainer-0", sys.executable, examples / "push_weights.py")).splitlines()
        assert len(pushed) == 3
        for line in pushed:
            assert [server.stdout.readline().split()[-1] for server in servers] == [line.split()[-1]] * 3


@pytest.mark.parametrize("provider", ["Tcp", pytest.param("Verbs", marks=pytest.mark.guest)])
def test_an_aborted_requests_pages_serve_the_next(tmp_path, examples, provider):
    manifest = (examples / "kv_cache.yaml").read_text().replace("[Verbs, Tcp]", f"[{provider}]")
    with Dev(tmp_path, f"{manifest}  requestTimeout: {PATIENCE}s\n") as dev:
        dev.run("prefill-0", sys.executable, examples / "kv_cache.py")
        assert sorted(succeed(dev.run("decode-0", sys.executable, examples / "kv_cache.py")).splitlines()) == [
            "request 1 has all its 64 pages",
            "request 2 was aborted, and its pages are free",
            "request 3 has all its 80 pages",
        ]


def test_the_docs_have_snippets():
    assert {"README.md-1", "python.md-2", "0.1.0-readme_0"} <= SNIPPETS.keys()


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs_as_both_roles(dev, name):
    ps, trainer = (dev.run(pod, sys.executable, "-c", SNIPPETS[name]) for pod in ("ps-0", "trainer-0"))
    succeed(trainer)
    if "me.requests()" in SNIPPETS[name]:
        assert ps.poll() is None
    else:
        succeed(ps)
