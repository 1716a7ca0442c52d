"""Any local rank, and a role's size."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import laneway
from rig import LOADERS, MANIFEST, Dev, until


def test_processes_that_take_any_local_rank_get_the_lowest_that_are_free(tmp_path):
    with Dev(tmp_path, LOADERS) as dev, ThreadPoolExecutor() as pool:

        def join(_=None):
            return dev.join("trainer-0", "loaders", local_rank="any")

        dev.join("trainer-0", "loaders", local_rank=1)
        members = sorted(pool.map(join, range(3)), key=lambda me: me.rank)
        assert [me.rank for me in members] == [0, 2, 3]
        with pytest.raises(laneway.RankTaken, match="each of the 4 local ranks of role trainer; raise processesPerPod"):
            join()
        members[1].close()
        assert join().rank == 2

        ps = dev.join("ps-0", "loaders")
        dev.kill_agent(1)
        members[2].peer("ps", 0).send(1, b"")
        assert ps.recv(1).result().peer.rank == 3


def test_the_argument_comes_before_laneways_variable_and_that_before_local_rank(dev, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "7")
    monkeypatch.setenv("LANEWAY_LOCAL_RANK", "any")
    assert [dev.join("trainer-0", local_rank=1).rank, dev.join("trainer-0").rank] == [1, 0]
    monkeypatch.setenv("LANEWAY_LOCAL_RANK", "some")
    with pytest.raises(laneway.Denied, match='LANEWAY_LOCAL_RANK is "some"'):
        dev.join("trainer-0")


def test_a_role_that_is_paired_by_local_rank_refuses_any(tmp_path):
    with Dev(tmp_path, MANIFEST.replace("{role: ps}", "{role: ps, pairing: SameLocalRank}")) as dev:
        for pod in "ps-0", "trainer-0":
            with pytest.raises(laneway.Denied, match="SameLocalRank"):
                dev.join(pod, local_rank="any")


def test_a_roles_size_follows_the_transport(ps, tmp_path):
    assert ps.role_size("trainer") is None
    (tmp_path / "job.yaml").write_text(MANIFEST.replace("processesPerPod: 2", "processesPerPod: 2, replicas: 3"))
    until(lambda: ps.role_size("trainer") == 6)
