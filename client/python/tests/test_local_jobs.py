"""Running a job on one machine: laneway.testing, `laneway run`, and the two wheels alone."""

import os
import re
import shlex
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import laneway.testing
from rig import BIN, MANIFEST, PATIENCE, ROOT, echo, until


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")


def run(directory, *roles, manifest=MANIFEST):
    (directory / "job.yaml").write_text(manifest)
    command = [BIN / "laneway", "run", "-f", "job.yaml", *roles]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=PATIENCE)


def readme(language):
    return re.search(rf"\n```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def test_the_fixture_gives_a_job_whose_members_call_each_other(laneway_job):
    job = laneway_job(MANIFEST, nodes=1)
    echo(job.join("ps"))
    assert job.join("trainer", local_rank=1).peer("ps", 0).call(0, b"hello").result() == b"hello"
    with pytest.raises(ValueError, match="no pod ps-1, only ps-0, trainer-0"):
        job.join("ps", 1)


def test_a_job_ends_with_its_block_and_one_that_cannot_start_says_why(tmp_path):
    (tmp_path / "job.yaml").write_text(MANIFEST)
    with laneway.testing.Job(tmp_path / "job.yaml") as job:
        me = job.join("ps")
        agent = Path("/proc", (job.directory / "node-0/agent.pid").read_text().strip())
    assert (me.closed, agent.exists(), job.directory.exists()) == (True, False, False)
    with pytest.raises(RuntimeError, match="lanes"):
        laneway.testing.Job(f"{MANIFEST}  lanes: 0\n")


def test_run_starts_each_process_of_each_role_and_ends_with_the_last_role(tmp_path):
    (tmp_path / "app.py").write_text(readme("python"))
    python = f"{shlex.quote(sys.executable)} app.py"
    done = run(tmp_path, f"ps={python}", f"trainer={python}")
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(done.stdout.splitlines()) == ["trainer-0 | b'HELLO'", "trainer-1 | b'HELLO'"]


def test_run_fails_with_any_process_and_leaves_none_behind(tmp_path):
    waits = "trainer=sleep 1000 & echo $! > pid.new$LOCAL_RANK; mv pid.new$LOCAL_RANK pid; wait"
    done = run(tmp_path, "ps=until test -e pid; do :; done; echo bad >&2; exit 3", waits)
    assert done.returncode == 1
    assert done.stderr.splitlines() == ["ps-0 | bad", "error: ps-0 failed (exit status: 3)"]
    command_line = Path("/proc", (tmp_path / "pid").read_text().strip(), "cmdline")
    until(lambda: not command_line.exists() or not command_line.read_bytes())


def test_run_lets_a_process_under_a_shell_finish_its_handler_of_sigterm(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWAY_LOCAL_RANK", "7")
    (tmp_path / "serve.py").write_text(
        "import os, pathlib, signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "shell = os.getppid()\n"
        "pathlib.Path('started').touch()\n"
        "signal.sigwait([signal.SIGTERM])\n"
        "while os.path.exists(f'/proc/{shell}'): pass\n"
        "print('saved', os.environ.get('LANEWAY_LOCAL_RANK'))\n"
    )
    done = run(tmp_path, f"ps={shlex.quote(sys.executable)} serve.py; :", "trainer=until test -e started; do :; done")
    assert (done.returncode, done.stdout) == (0, "ps-0 | saved None\n")


@pytest.mark.parametrize(
    ("roles", "words"),
    [(["pss=true"], 'no role "pss"'), (["ps"], "expected ROLE=COMMAND"), (["ps=true", "ps=true"], "two commands")],
)
def test_run_refuses_a_bad_role_before_it_starts_anything(tmp_path, roles, words):
    done = run(tmp_path, *roles)
    assert done.returncode != 0
    assert words in done.stderr


@pytest.mark.wheels
def test_the_two_wheels_alone_run_the_readmes_example(tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv/bin"
    wheels = sorted(Path(os.environ["LANEWAY_TEST_WHEELS"]).glob("*.whl"))
    assert len(wheels) == 2
    subprocess.check_call([programs / "pip", "install", "--quiet", "--no-index", *wheels])
    assert "verbs" not in subprocess.check_output(["ldd", programs / "laneway-agent"], text=True)

    (tmp_path / "job.yaml").write_text(readme("yaml"))
    (tmp_path / "app.py").write_text(readme("python"))
    [command] = re.findall(r"^laneway run .*", (ROOT / "README.md").read_text(), re.MULTILINE)
    output = subprocess.check_output(["/bin/sh", "-c", command], cwd=tmp_path, env={"PATH": str(programs)}, text=True)
    assert output == "trainer-0 | b'HELLO'\n"
