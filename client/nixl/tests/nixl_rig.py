"""NIXL agents in processes of their own, since a process joins only once."""

import ctypes
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np

import laneway.nixl
from rig import PATIENCE, ROOT, Dev, until

MANIFEST = (ROOT / "examples/vllm/transport.yaml").read_text() + f"  requestTimeout: {PATIENCE}s\n"
PLUGINS = Path(laneway.nixl.__file__).parent


class Agent:
    """A NIXL agent. Its regions are named by their index, and its requests by what `request` gives."""

    def __init__(self, name, params=None, sync_mode="NONE"):
        # The package `nixl` would import PyTorch, if that is there, to choose between its wheels.
        from nixl_cu12 import _api as nixl

        mode = nixl.nixl_thread_sync_t[f"NIXL_THREAD_SYNC_{sync_mode}"]
        self.nixl = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[], capture_telemetry=True, sync_mode=mode))
        self.nixl.create_backend("LANEWAY", params or {})
        self.arrays, self.registered, self.requests, self.received = [], [], [], {}

    def call(self, method, *args):
        return getattr(self.nixl, method)(*args)

    def register(self, size, seed=None):
        """Gives its address. It holds zeros, or `noise(size, seed)`."""
        array = np.zeros(size, np.uint8) if seed is None else noise(size, seed)
        self.arrays.append(array)
        return self.register_at(array.ctypes.data, size, "DRAM")

    def register_at(self, address, size, kind):
        self.registered.append(self.nixl.register_memory([(address, size, 0, "")], kind))
        return address

    def deregister(self, region):
        self.nixl.deregister_memory(self.registered[region])

    def contents(self, region):
        return self.arrays[region].tobytes()

    def request(self, operation, peer, blocks, kinds=("DRAM", "DRAM")):
        """A block is a local address, a remote one and a length."""
        sides = [self.nixl.get_xfer_descs([(it[side], it[2], 0) for it in blocks], kinds[side]) for side in (0, 1)]
        self.requests.append(self.nixl.initialize_xfer(operation, *sides, peer))
        return len(self.requests) - 1

    def post(self, request, notification=b""):
        return self.nixl.transfer(self.requests[request], notification)

    def state(self, request):
        return self.nixl.check_xfer_state(self.requests[request])

    def release(self, request):
        self.requests[request].release()

    def move(self, operation, peer, blocks, notification=b"", kinds=("DRAM", "DRAM")):
        request = self.request(operation, peer, blocks, kinds)
        self.post(request, notification)
        self.finish(request)
        return request

    def finish(self, request):
        until(lambda: self.state(request) == "DONE")

    def notifications(self, count):
        """Waits until that many have come in all, and gives them by sender."""

        def have_come():
            for sender, messages in self.nixl.get_new_notifs().items():
                self.received.setdefault(sender, []).extend(messages)
            return sum(map(len, self.received.values())) >= count

        until(have_come)
        return self.received


def noise(size, seed):
    return np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)


def serve(pipe, environment, log):
    os.dup2(os.open(log, os.O_WRONLY), 2)
    os.environ.update(environment)
    agents = {}
    while message := pipe.recv():
        function, args = message
        try:
            pipe.send((function(agents, *args), None))
        except Exception as error:
            pipe.send((None, f"{type(error).__name__}: {error}"))


def create(agents, name, *args):
    agents[name] = Agent(name, *args)


def destroy(agents, name):
    del agents[name]


def invoke(agents, name, method, *args):
    return getattr(agents[name], method)(*args)


def load_stand_in(agents, path):
    agents["cuda"] = ctypes.CDLL(path)
    agents["cuda"].stand_in_memory.restype = ctypes.c_void_p


class NixlError(Exception):
    pass


class Process:
    def __init__(self, environment, log):
        context = multiprocessing.get_context("spawn")
        self.log = log
        log.touch()
        self._pipe, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(far_end, environment, log))
        self.process.start()
        far_end.close()

    def run(self, function, *args):
        """Runs `function(agents, *args)` there."""
        self._pipe.send((function, args))
        assert self._pipe.poll(2 * PATIENCE)
        result, error = self._pipe.recv()
        if error:
            raise NixlError(error)
        return result

    def agent(self, name, *args):
        self.run(create, name, *args)
        return Proxy(self, name)

    def lines(self):
        """What the plugin has logged."""
        return [line for line in self.log.read_text().splitlines() if " laneway: " in line]

    def signal(self, number):
        os.kill(self.process.pid, number)

    def exit(self):
        self._pipe.send(None)
        self.process.join(PATIENCE)
        assert self.process.exitcode == 0, self.log.read_text()

    def kill(self):
        if self.process.is_alive():
            self.signal(signal.SIGKILL)
        self.process.join()
        self._pipe.close()


class Proxy:
    """An Agent in another process."""

    def __init__(self, process, name):
        self.process, self.name = process, name

    def __getattr__(self, method):
        return lambda *args: self.process.run(invoke, self.name, method, *args)

    def load(self, other):
        self.call("add_remote_agent", other.call("get_agent_metadata"))


class Job(Dev):
    def __init__(self, directory, providers="[Tcp]", *flags, manifest=MANIFEST):
        directory.mkdir(exist_ok=True)
        super().__init__(directory, manifest.replace("[Verbs, Tcp]", providers), *flags)
        self.processes = 0

    def process(self, role, **variables):
        self.processes += 1
        environment = {
            "LANEWAY_SOCKET": str(self.socket(f"{role}-0")),
            "LANEWAY_TRANSPORT": "kv",
            "NIXL_LOG_LEVEL": "WARN",
            "NIXL_PLUGIN_DIR": str(PLUGINS),
        }
        process = Process(environment | variables, self.dir.with_name(f"process-{self.processes}.log"))
        self.callback(process.kill)
        return process

    def pair(self, *args, **variables):
        """A prefill agent, and a decode agent."""
        processes = [self.process(role, **variables) for role in ("prefill", "decode")]
        return [process.agent(name, *args) for process, name in zip(processes, ("prefill", "decode"), strict=True)]
