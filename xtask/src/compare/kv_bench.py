"""One side of a transfer of a paged cache, which answers requests as yardstick.c does.

kv_bench.py LIBRARY FOLDER CORE CORE THREADS, with YARDSTICK_RANK and YARDSTICK_IP. Rank 0 writes scattered pages of every
layer to rank 1, which checks them all. The peers list their descriptors before the clock starts.
"""

import ctypes
import importlib
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing import connection
from typing import Any

LIBRARY, FOLDER, *CORES, _ = sys.argv[1:]
RANK, IP = int(os.environ["YARDSTICK_RANK"]), os.environ["YARDSTICK_IP"]
# Every library has threads of its own, so both sides get both cores.
os.sched_setaffinity(0, map(int, CORES))

import numpy as np
from numpy.typing import NDArray

# The layers, and the pages of each that move, by a page's size.
SHAPES = {16 << 10: (32, 128), 1 << 10: (128, 8192)}
POLLS = 1000
Pages = NDArray[np.int64]
Step = Callable[[], object]


def meet() -> Any:
    if RANK == 1:
        return connection.Listener(f"{FOLDER}/ranks").accept()
    while not os.path.exists(f"{FOLDER}/ranks"):
        time.sleep(0.01)
    time.sleep(0.01)
    return connection.Client(f"{FOLDER}/ranks")


OTHER = meet()


def swap(value: object) -> Any:
    OTHER.send(value)
    return OTHER.recv()


def addresses(starts: list[int], pages: Pages, size: int) -> Pages:
    return np.ravel(np.array(starts)[:, None] + pages * size)


class Weftline:
    def __init__(self, layers: list[Any], size: int) -> None:
        self.endpoint = importlib.import_module("weftline").Endpoint()
        self.peer = self.endpoint.peer(swap(self.endpoint.address))
        self.regions = [self.endpoint.register(layer, "w") for layer in layers]
        self.plan = self.endpoint.prepare(self.regions, page_bytes=size)

    def starter(self, local: Pages, remote: Pages) -> Callable[[], Any]:
        self.grant = self.endpoint.grant(self.regions)
        iput, peer, keys = self.plan.iput, self.peer, swap(self.grant.keys)
        return lambda: iput(peer, keys, local, remote, notify=1)

    def step(self, local: Pages, remote: Pages) -> Step:
        start = self.starter(local, remote)
        return (lambda: start().wait()) if RANK == 0 else (lambda: self.endpoint.notification(1, source=self.peer))


class Bare(Weftline):
    """The floors. A start only copies the page numbers, which the caller may change as soon as it returns.

    Pages cross in one copy, of which each rank makes half on a core of its own, from lists that are ready.
    """

    IOV_MAX = 1024

    def __init__(self, layers: list[Any], size: int) -> None:
        super().__init__(layers, size)
        self.size, self.ours = size, [layer.ctypes.data for layer in layers]
        self.pid, self.theirs = swap((os.getpid(), self.ours))
        self.copy = ctypes.CDLL(None)[["process_vm_writev", "process_vm_readv"][RANK]]
        self.copy.argtypes = [ctypes.c_int, *[ctypes.c_size_t] * 5]

    def _half(self, starts: list[int], pages: Pages) -> Any:
        places = np.split(addresses(starts, pages, self.size), 2)[RANK]
        return np.column_stack([places, np.full_like(places, self.size)]).reshape(-1, self.IOV_MAX, 2)

    def step(self, local: Pages, remote: Pages) -> Step:
        own, other = (remote, local) if RANK else (local, remote)
        batches = list(zip(self._half(self.ours, own), self._half(self.theirs, other), strict=True))
        os.sched_setaffinity(0, [int(CORES[RANK])])

        def step() -> None:
            for here, there in batches:
                if self.copy(self.pid, here.ctypes.data, self.IOV_MAX, there.ctypes.data, self.IOV_MAX, 0) < 0:
                    sys.exit("the bare copy failed")
            swap(None)
            os.sched_setaffinity(0, map(int, CORES))

        return step

    def starter(self, local: Pages, remote: Pages) -> Callable[[], Any]:
        self.start = super().starter(local, remote)
        return lambda: local.tobytes() and remote.tobytes() and self

    def wait(self) -> None:
        self.start().wait()


class Nixl:
    def __init__(self, layers: list[Any], size: int) -> None:
        api = importlib.import_module("nixl_cu12._api")
        # Its progress thread would spin, also through the turns of the others. Both sides poll in its place.
        self.agent = api.nixl_agent(f"{RANK}-{size}", api.nixl_agent_config(enable_prog_thread=False, backends=["UCX"]))
        self.agent.register_memory([(layer.ctypes.data, layer.nbytes, 0, "") for layer in layers], "DRAM")
        self.size, self.ours = size, [layer.ctypes.data for layer in layers]
        metadata, self.theirs = swap((self.agent.get_agent_metadata(), self.ours))
        self.peer, self.handle = self.agent.add_remote_agent(metadata), None

    def _listed(self, starts: list[int], pages: Pages) -> Any:
        places = addresses(starts, pages, self.size)
        rows = np.column_stack([places, np.full_like(places, self.size), np.zeros_like(places)])
        return self.agent.get_xfer_descs(rows.astype(np.uint64), "DRAM")

    def _write(self) -> None:
        state = self.agent.transfer(self.handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(self.handle)
        if state != "DONE":
            sys.exit(f"NIXL's transfer ended as {state}")

    def _hear(self) -> None:
        while not self.agent.get_new_notifs():
            pass

    def step(self, local: Pages, remote: Pages) -> Step:
        if RANK == 1:
            return self._hear
        if self.handle:
            self.agent.release_xfer_handle(self.handle)
        sides = self._listed(self.ours, local), self._listed(self.theirs, remote)
        self.handle = self.agent.initialize_xfer("WRITE", *sides, self.peer, b"1")
        return self._write


class Mooncake:
    BATCH = 256

    def __init__(self, layers: list[Any], size: int) -> None:
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        self.engine.initialize(IP, "P2PHANDSHAKE", "tcp", "")
        self.size, self.ours = size, [layer.ctypes.data for layer in layers]
        for layer in layers:
            self.engine.register_memory(layer.ctypes.data, layer.nbytes)
        self.peer, self.theirs = swap((f"{IP}:{self.engine.get_rpc_port()}", self.ours))

    def step(self, local: Pages, remote: Pages) -> Step:
        if RANK == 1:
            return lambda: None
        ours, theirs = (
            addresses(*side, self.size).reshape(-1, self.BATCH).tolist()
            for side in [(self.ours, local), (self.theirs, remote)]
        )
        sizes, write = [self.size] * self.BATCH, self.engine.batch_transfer_sync_write

        def step() -> None:
            if any(write(self.peer, *batch, sizes) for batch in zip(ours, theirs, strict=True)):
                sys.exit("Mooncake's transfer failed")

        return step


class Cache:
    """Each word of the source holds its own place, so no page can pass for another."""

    def __init__(self, size: int) -> None:
        (self.depth, self.moved), self.size = SHAPES[size], size
        self.pages = self.moved * 5 // 4
        self.layers = [self._content(layer, np.arange(self.pages)) * (1 - RANK) for layer in range(self.depth)]
        libraries = {"weftline": Weftline, "bare": Bare, "nixl": Nixl, "mooncake": Mooncake}
        self.library: Any = libraries[LIBRARY](self.layers, size)
        self.random = np.random.default_rng(0)
        self.measure("pages", 0)

    def _content(self, layer: int, pages: Pages) -> Pages:
        words = self.size // 8
        return (layer * self.pages + pages[:, None]) * words + np.arange(words)

    def _once(self, test: str, local: Pages, remote: Pages) -> float:
        """Megabytes a second, or nanoseconds."""
        step = self.library.step(local, remote) if test == "pages" else self.library.starter(local, remote)
        swap(None)
        if test != "pages" and RANK == 1:
            self.library.endpoint.notification(1)
            return 0
        start = time.perf_counter_ns()
        handle = step()
        took = time.perf_counter_ns() - start
        if test == "pages":
            return self.depth * self.moved * self.size * 1e3 / took
        if test == "poll":
            start = time.perf_counter_ns()
            polls = [handle.done() for _ in range(POLLS)]
            took = (time.perf_counter_ns() - start) // POLLS
            if polls[0]:
                sys.exit("the transfer was over before it was polled")
        handle.wait()
        return took

    def measure(self, test: str, budget: float) -> float:
        samples: list[float] = []
        # Starts and polls are short, and one transfer gives only one of them.
        least, end = 1 if test == "pages" else 5, time.perf_counter() + budget
        while any([more := len(samples) < least or time.perf_counter() < end, swap(more)]):
            local, remote = (self.random.permutation(self.pages)[: self.moved] for _ in range(2))
            samples.append(self._once(test, local, remote))
            swap(None)
        if RANK == 1 and not self._holds(local, remote):
            sys.exit(f"{LIBRARY} gave wrong pages")
        figure = statistics.median(samples)
        return float([figure, swap(figure)][RANK])

    def _holds(self, local: Pages, remote: Pages) -> bool:
        return all(np.array_equal(layer[remote], self._content(at, local)) for at, layer in enumerate(self.layers))


def main() -> None:
    caches: dict[int, Cache] = {}
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(f"{FOLDER}/control")
        for request in control.makefile():
            test, size, budget = request.split()
            cache = caches[int(size)] = caches.get(int(size)) or Cache(int(size))
            control.sendall(f"{cache.measure(test, float(budget))}\n".encode())


main()
