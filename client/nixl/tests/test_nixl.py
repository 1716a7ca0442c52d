"""The backend, through NIXL's own Python package."""

import ctypes
import gc
import importlib.metadata
import os
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nixl_rig
from nixl_rig import MANIFEST, Job, NixlError, noise
from rig import BIN, ROOT, compile_stand_in, is_stopped, until

MIB = 1 << 20
BLOCK = 16 << 10
GPU = 0x7E00_0000_0000


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as job:
        yield job


@pytest.fixture
def pair(job):
    """Each has one region of 4 MiB, and decode has loaded prefill's metadata. The last is a block for all of both."""
    prefill, decode = job.pair()
    theirs, ours = prefill.register(4 * MIB, 1), decode.register(4 * MIB)
    decode.load(prefill)
    return prefill, decode, [(ours, theirs, 4 * MIB)]


def assert_fails(agent, status, words, call):
    before = len(agent.lines() if isinstance(agent, nixl_rig.Process) else agent.process.lines())
    with pytest.raises(NixlError, match=status):
        call()
    [line] = (agent if isinstance(agent, nixl_rig.Process) else agent.process).lines()[before:]
    assert words in line


def stop(agent):
    agent.process.signal(signal.SIGSTOP)
    until(lambda: is_stopped(agent.process.process.pid))


@pytest.mark.parametrize("providers", ["[Tcp]", "[Local]", pytest.param("[Verbs]", marks=pytest.mark.guest)])
def test_blocks_of_many_regions_are_read_and_written_and_each_notification_follows_its_data(tmp_path, providers):
    regions, count = 5, 24
    with Job(tmp_path, providers, "--nodes", "1" if providers == "[Local]" else "2") as job:
        prefill, decode = job.pair()
        theirs = [prefill.register(2 * count * BLOCK + 1, seed) + 1 for seed in range(regions)]
        ours = [decode.register(count * BLOCK) for _ in range(regions)]
        decode.load(prefill)
        order = np.random.default_rng(0).permutation(count).tolist()

        def blocks(first):
            return [
                (ours[region] + index * BLOCK, theirs[region] + (first + place) * BLOCK, BLOCK)
                for index, place in enumerate(order)
                for region in range(regions)
            ]

        decode.move("READ", "prefill", blocks(0), b"read")
        # It is never checked, so only the plugin's own thread can send the notification.
        decode.post(decode.request("WRITE", "prefill", blocks(count)), b"written\0")
        assert prefill.notifications(2) == {"decode": [b"read", b"written\0"]}
        for region in range(regions):
            source = noise(2 * count * BLOCK + 1, region)[1:].reshape(-1, BLOCK)[:count]
            assert decode.contents(region) == source[order].tobytes()
            assert prefill.contents(region)[1:] == 2 * source.tobytes()
        for agent in decode, prefill:
            agent.process.exit()
            assert agent.process.lines() == []


def telemetry(agents, request):
    found = agents["decode"].nixl.get_xfer_telemetry(agents["decode"].requests[request])
    return found.totalBytes, found.descCount


def test_a_request_is_posted_again_with_the_same_notification_or_another(pair):
    prefill, decode, whole = pair
    request = decode.request("WRITE", "prefill", whole)
    for notification in b"one", b"", b"two":
        assert decode.post(request, notification) == "PROC"
        decode.finish(request)
    # NIXL keeps a request's notification unless it is given a new one.
    assert prefill.notifications(3) == {"decode": [b"one", b"one", b"two"]}
    assert prefill.contents(0) == bytes(4 * MIB)
    assert decode.process.run(telemetry, request) == (4 * MIB, 1)


def test_descriptors_may_be_empty_and_may_share_a_destination(pair):
    prefill, decode, [(ours, theirs, _)] = pair
    decode.move("READ", "prefill", [(ours, theirs, 0)], b"nothing")
    decode.move("READ", "prefill", [(ours, theirs, BLOCK)] * 2, b"twice")
    assert prefill.notifications(2) == {"decode": [b"nothing", b"twice"]}
    assert decode.contents(0) == prefill.contents(0)[:BLOCK].ljust(4 * MIB, b"\0")


def notify_many(agents, count):
    for number in range(count):
        agents["decode"].nixl.send_notif("prefill", b"%d" % number)


def test_notifications_keep_their_order_for_a_target_that_makes_no_calls_and_outlast_their_sender(pair):
    prefill, decode, whole = pair
    decode.process.run(notify_many, 40_000)
    decode.move("READ", "prefill", whole, b"moved")
    decode.call("send_notif", "prefill", b"last")
    decode.process.exit()
    assert prefill.notifications(40_002) == {"decode": [b"%d" % n for n in range(40_000)] + [b"moved", b"last"]}


def test_agents_of_one_process_share_its_rank_reach_themselves_and_get_only_their_own_notifications(job):
    process, decode = job.process("prefill", LANEWAY_LOG="info"), job.process("decode").agent("decode")
    first, second = process.agent("first"), process.agent("second")
    source, copy, other = first.register(3 * MIB, 1), first.register(3 * MIB), second.register(3 * MIB)
    first.move("WRITE", "first", [(source, copy, 3 * MIB)], b"to itself")
    second.load(first)
    second.move("READ", "first", [(other, copy, 3 * MIB)], b"next door")
    assert second.contents(0) == first.contents(1) == noise(3 * MIB, 1).tobytes()

    for agent in first, second:
        decode.load(agent)
        decode.call("send_notif", agent.name, agent.name.encode())
    assert first.notifications(3) == {"first": [b"to itself"], "second": [b"next door"], "decode": [b"first"]}
    assert second.notifications(1) == {"decode": [b"second"]}
    assert sum('joined "kv" as prefill-0' in line for line in process.lines()) == 1
    assert not any("prefill-1" in line for line in process.lines())

    ours = decode.register(8)
    process.run(nixl_rig.destroy, "second")
    assert_fails(decode, "REMOTE_DISCONNECT", "is gone", lambda: decode.move("READ", "second", [(ours, other, 8)]))
    decode.move("READ", "first", [(ours, source, 8)])


def read_from_threads(agents, whole, threads, each):
    agent, [(ours, theirs, size)] = agents["decode"], whole

    def read(thread):
        for turn in range(thread, threads * each, threads):
            share = size // (threads * each)
            sides = [agent.nixl.get_xfer_descs([(it + turn * share, share, 0)], "DRAM") for it in (ours, theirs)]
            handle = agent.nixl.initialize_xfer("READ", *sides, "prefill", b"%d" % turn)
            state = agent.nixl.transfer(handle)
            while state == "PROC":
                state = agent.nixl.check_xfer_state(handle)
            handle.release()

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))


@pytest.mark.parametrize("sync_mode", ["NONE", "STRICT", "RW"])
def test_many_threads_use_one_agent(job, sync_mode):
    prefill, decode = job.pair(None, sync_mode)
    theirs, ours = prefill.register(4 * MIB, 1), decode.register(4 * MIB)
    decode.load(prefill)
    decode.process.run(read_from_threads, [(ours, theirs, 4 * MIB)], 4, 32)
    assert decode.contents(0) == prefill.contents(0)
    assert sorted(map(int, prefill.notifications(128)["decode"])) == list(range(128))


def test_a_peer_is_removed_and_added_again(pair):
    prefill, decode, whole = pair
    decode.call("make_connection", "prefill")
    decode.call("remove_remote_agent", "prefill")
    with pytest.raises(NixlError, match="NOT_FOUND"):
        decode.move("READ", "prefill", whole)
    decode.load(prefill)
    decode.move("READ", "prefill", whole)
    assert decode.contents(0) == prefill.contents(0)


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_a_peer_that_is_gone_gives_the_disconnect_error_and_its_successor_works(job, pair, end):
    prefill, decode, whole = pair
    decode.move("READ", "prefill", whole)
    getattr(prefill.process, end)()
    assert_fails(decode, "REMOTE_DISCONNECT", "successor's", lambda: decode.move("READ", "prefill", whole))

    successor = job.process("prefill").agent("prefill")
    theirs = successor.register(4 * MIB, 2)
    if decode.call("check_remote_metadata", "prefill"):
        decode.call("remove_remote_agent", "prefill")
    decode.load(successor)
    decode.move("READ", "prefill", [(whole[0][0], theirs, 4 * MIB)], b"again")
    assert (decode.contents(0), successor.notifications(1)) == (successor.contents(0), {"decode": [b"again"]})


@pytest.mark.parametrize("how", ["release", "deregister", "remove"])
def test_a_request_in_flight_is_stopped_and_then_touches_nothing_and_notifies_nobody(pair, how):
    prefill, decode, whole = pair
    other = decode.register(8)
    decode.move("READ", "prefill", [(other, whole[0][1], 8)])
    metadata = prefill.call("get_agent_metadata")
    stop(prefill)
    request = decode.request("READ", "prefill", whole)
    assert decode.post(request, b"never") == "PROC"
    with pytest.raises(NixlError, match="REPOST_ACTIVE"):
        decode.post(request)
    if how == "release":
        decode.release(request)
    elif how == "remove":
        decode.call("remove_remote_agent", "prefill")
        with pytest.raises(NixlError, match="NOT_FOUND"):
            decode.state(request)
        decode.call("add_remote_agent", metadata)
    else:
        decode.deregister(0)
        assert "cancelling 1 in flight" in decode.process.lines()[-1]
        with pytest.raises(NixlError, match="CANCELED"):
            decode.state(request)
        assert_fails(decode, "NOT_FOUND", "deregistered", lambda: decode.post(request))
    prefill.process.signal(signal.SIGCONT)
    decode.move("READ", "prefill", [(other, whole[0][1], 8)], b"later")
    assert (prefill.notifications(1), decode.contents(0)) == ({"decode": [b"later"]}, bytes(4 * MIB))


def test_a_range_that_is_not_registered_at_either_end_is_not_found(pair):
    prefill, decode, [(ours, theirs, size)] = pair
    with pytest.raises(NixlError, match="NOT_FOUND"):
        decode.move("READ", "prefill", [(ours + 1, theirs, size)])
    prefill.deregister(0)
    assert_fails(
        decode, "NOT_FOUND", "load its metadata anew", lambda: decode.move("WRITE", "prefill", [(ours, theirs, 9)])
    )
    assert prefill.contents(0) == noise(size, 1).tobytes()
    decode.call("send_notif", "prefill", b"still there")
    assert prefill.notifications(1) == {"decode": [b"still there"]}


def test_a_peer_that_is_not_known_yet_works_once_it_is_with_no_reload(tmp_path):
    connected = "      connectsTo:\n        - role: prefill\n"
    third = (
        "    - {name: other, selector: {matchLabels: {app: other}}, connectsTo: [{role: prefill}, {role: decode}]}\n"
    )
    with Job(tmp_path, manifest=MANIFEST.replace(connected, third)) as job:
        prefill, decode = job.pair()
        blocks = [(decode.register(8), prefill.register(8, 1), 8)]
        decode.load(prefill)
        assert_fails(decode, "REMOTE_DISCONNECT", "connectsTo", lambda: decode.move("READ", "prefill", blocks))
        patch = '[{"op": "add", "path": "/spec/roles/1/connectsTo", "value": [{"role": "prefill"}]}]'
        kubectl = ["kubectl", "--kubeconfig", job.dir / "kubeconfig"]
        subprocess.check_call([*kubectl, "patch", "transport/kv", "--type=json", "--patch", patch])
        # Before 1.5, NIXL itself drops a peer on that error.
        if importlib.metadata.version("nixl-cu12").startswith("1.4."):
            decode.load(prefill)
        decode.call("send_notif", "prefill", b"connected")
        assert prefill.notifications(1) == {"decode": [b"connected"]}
        decode.move("READ", "prefill", blocks)


def close_standard_error(_):
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    os.close(reader)


def test_an_error_is_still_a_status_when_it_cannot_be_logged(pair):
    prefill, decode, whole = pair
    decode.process.run(close_standard_error)
    prefill.deregister(0)
    with pytest.raises(NixlError, match="NOT_FOUND"):
        decode.move("READ", "prefill", whole)


def fork_and_use(agents):
    if (child := os.fork()) == 0:
        refusal = ""
        try:
            agents["decode"].nixl.send_notif("prefill", b"from the child")
        except Exception as error:
            refusal += str(error)
        parents = weakref.ref(agents.pop("decode").nixl)
        gc.collect()
        nixl_rig.Agent("child")
        os._exit("NOT_ALLOWED" not in refusal or parents() is not None)
    return os.waitpid(child, 0)[1]


def test_a_forked_child_is_refused_its_parents_agent_makes_its_own_and_disturbs_nothing(pair):
    prefill, decode, whole = pair
    assert decode.process.run(fork_and_use) == 0
    decode.move("READ", "prefill", whole, b"from the parent")
    assert prefill.notifications(1) == {"decode": [b"from the parent"]}


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"LANEWAY_TRANSPORT": ""}, "LANEWAY_TRANSPORT is not set"),
        ({"LANEWAY_SOCKET": "/absent/agent.sock"}, "mount a volume"),
        ({"LANEWAY_STAGING": "maybe"}, "make it 1 or 0"),
        ({"LANEWAY_NEAR": "the moon"}, "the moon"),
    ],
)
def test_a_backend_that_cannot_start_says_what_to_do(job, variables, words):
    process = job.process("decode", **variables)
    assert_fails(process, "NIXL_ERR_BACKEND", words, lambda: process.agent("decode"))


def test_metadata_that_is_damaged_or_of_another_job_is_a_mismatch(tmp_path, job):
    prefill, decode = job.pair()
    address = prefill.register(MIB).to_bytes(8, "little")
    metadata = prefill.call("get_agent_metadata")
    places = [metadata.index(b"LWn1") + 3, metadata.index(b"LWn1") + 20, metadata.rindex(b"LWx2") + 20]
    for place in *places, metadata.index(address) + 2, metadata.index(address) + 9, metadata.rindex(address):
        damaged = bytearray(metadata)
        damaged[place] ^= 1
        assert_fails(decode, "MISMATCH", "damaged", lambda it=bytes(damaged): decode.call("add_remote_agent", it))
    with Job(tmp_path / "other") as other:
        stranger = other.process("prefill").agent("stranger")
        assert_fails(decode, "MISMATCH", "another transport", lambda: decode.load(stranger))
    decode.load(prefill)


@pytest.fixture
def stand_in_path(pytestconfig):
    return str(compile_stand_in(pytestconfig))


def gpu_bytes(agents, size, fill=None):
    memory = (ctypes.c_char * size).from_address(agents["cuda"].stand_in_memory())
    if fill:
        memory.raw = fill
    return memory.raw


def gpu_agent(job, role, stand_in_path, params=None, **variables):
    process = job.process(role, **variables)
    process.run(nixl_rig.load_stand_in, stand_in_path)
    return process.agent(role, params)


def test_vram_is_staged_on_request_by_a_parameter_or_a_variable(job, stand_in_path):
    prefill = gpu_agent(job, "prefill", stand_in_path, {"staging": "true"})
    decode = gpu_agent(job, "decode", stand_in_path, LANEWAY_STAGING="1")
    assert prefill.call("get_backend_params", "LANEWAY") == {"staging": "true"}
    assert prefill.call("get_backend_mem_types", "LANEWAY") == ["DRAM_SEG", "VRAM_SEG"]
    data = prefill.process.run(gpu_bytes, 3 * MIB, noise(3 * MIB, 1).tobytes())
    for agent in prefill, decode:
        agent.register_at(GPU, 3 * MIB, "VRAM")
    host = decode.register(MIB)
    decode.load(prefill)
    decode.move("READ", "prefill", [(GPU, GPU + MIB, 2 * MIB), (GPU + 2 * MIB, GPU, MIB)], b"", ("VRAM", "VRAM"))
    assert decode.process.run(gpu_bytes, 3 * MIB) == data[MIB:] + data[:MIB]
    decode.move("WRITE", "prefill", [(host, GPU, MIB)], b"", ("DRAM", "VRAM"))
    assert prefill.process.run(gpu_bytes, 3 * MIB) == bytes(MIB) + data[MIB:]


def test_vram_that_cannot_be_reached_is_refused_with_the_remedy(job, stand_in_path):
    decode = gpu_agent(job, "decode", stand_in_path, {"staging": "0"}, LANEWAY_STAGING="1")
    # NIXL gives this status for whatever a backend says of a registration.
    assert_fails(decode, "NIXL_ERR_BACKEND", "LANEWAY_STAGING=1", lambda: decode.register_at(GPU, MIB, "VRAM"))
    assert_fails(decode, "NIXL_ERR_BACKEND", "as DRAM", lambda: decode.register_at(4096, MIB, "VRAM"))


@pytest.mark.guest
def test_a_dma_buf_that_the_device_refuses_fails_its_request_with_the_remedy(tmp_path, stand_in_path):
    with Job(tmp_path, "[Verbs]") as job:
        prefill = gpu_agent(job, "prefill", stand_in_path, STAND_IN_UDMABUF="1")
        decode = job.process("decode").agent("decode")
        blocks = [(decode.register(BLOCK), prefill.register_at(GPU, BLOCK, "VRAM"), BLOCK)]
        decode.load(prefill)
        kinds = ("DRAM", "VRAM")
        assert_fails(
            decode, "NOT_SUPPORTED", "LANEWAY_STAGING=1", lambda: decode.move("READ", "prefill", blocks, b"", kinds)
        )
        prefill.deregister(0)


def make_current(agents, device):
    agents["cuda"].cuInit(0)
    agents["cuda"].cuCtxPushCurrent_v2(40 + device)


def test_a_process_joins_near_its_current_gpu(job, stand_in_path):
    process = job.process("decode")
    process.run(nixl_rig.load_stand_in, stand_in_path)
    process.run(make_current, 1)
    # The stand-in's GPUs are not on this machine's bus.
    assert_fails(process, "NIXL_ERR_BACKEND", "00fe:bb:00.0", lambda: process.agent("decode"))


def test_no_transfer_fails_through_resets_agent_kills_and_a_restart_of_the_target():
    lab = ROOT / "tests/lab"
    pair = [lab / "nixl_pair.py", "--backend", "LANEWAY", "--cut", "--rounds", "1", "--laneway", BIN / "laneway"]
    run = subprocess.run([lab / "isolated", sys.executable, *pair], capture_output=True, text=True)
    assert (run.returncode, run.stdout.count("all bytes correct")) == (0, 10), run.stdout + run.stderr
