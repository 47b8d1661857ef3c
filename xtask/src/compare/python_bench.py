"""Weftline, mpi4py and pyzmq between the same two Python processes, on NumPy arrays.

mpiexec -n 2 python python_bench.py latency|bandwidth SIZE SECONDS CORE,CORE LIBRARY...
prints a line for each library: its name, and one-way nanoseconds or MB/s.
"""

import contextlib
import mmap
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
import zmq
from mpi4py import MPI
from numpy.typing import NDArray

import weftline

WORLD = MPI.COMM_WORLD
LEADS = WORLD.rank == 0
OTHER = 1 - WORLD.rank

Array = NDArray[np.uint8]
# Sends and receives this many times, or the reverse. Each library's own calls are in the loop itself.
Exchange = Callable[[int, Array, Array], None]


@contextlib.contextmanager
def on_weftline() -> Iterator[Exchange]:
    def exchange(count: int, out: Array, into: Array) -> None:
        send, recv = endpoint.send, endpoint.recv_into
        if LEADS:
            for _ in range(count):
                send(peer, 1, out)
                recv(into, 1)
        else:
            for _ in range(count):
                recv(into, 1)
                send(peer, 1, out)

    with weftline.Endpoint() as endpoint:
        peer = endpoint.peer(WORLD.allgather(endpoint.address)[OTHER])
        yield exchange


@contextlib.contextmanager
def on_mpi4py() -> Iterator[Exchange]:
    def exchange(count: int, out: Array, into: Array) -> None:
        send, recv, peer = WORLD.Send, WORLD.Recv, OTHER
        if LEADS:
            for _ in range(count):
                send(out, peer, 1)
                recv(into, peer, 1)
        else:
            for _ in range(count):
                recv(into, peer, 1)
                send(out, peer, 1)

    yield exchange


@contextlib.contextmanager
def on_pyzmq() -> Iterator[Exchange]:
    def exchange(count: int, out: Array, into: Array) -> None:
        send, recv = socket.send, socket.recv_into
        if LEADS:
            for _ in range(count):
                send(out)
                recv(into)
        else:
            for _ in range(count):
                recv(into)
                send(out)

    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.Context() as context,
        context.socket(zmq.PAIR) as socket,
    ):
        (socket.bind if LEADS else socket.connect)(f"ipc://{WORLD.bcast(folder)}/socket")
        yield exchange


def array(size: int, seed: int) -> Array:
    """On ordinary pages, as `weftline bench` has them."""
    values = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
    values[:] = np.resize(np.random.default_rng(seed).integers(0, 256, 8191, np.uint8), size)
    return values


def seconds_per_exchange(exchange: Exchange, sizes: tuple[int, int], seconds: float) -> float:
    """Rank 0 sends the first size, and rank 1 answers with the second."""
    out, into = array(sizes[WORLD.rank], WORLD.rank), array(sizes[OTHER], 2)
    expected = array(sizes[OTHER], OTHER)
    exchange(2, out, into)
    count = 2
    while True:
        into.fill(0)
        WORLD.Barrier()
        start = time.perf_counter()
        exchange(count, out, into)
        elapsed: float = WORLD.bcast(time.perf_counter() - start)
        if not np.array_equal(into, expected):
            raise SystemExit("wrong data")
        if elapsed >= seconds:
            return elapsed / count
        count *= 2


def main(test: str, size: str, seconds: str, cores: str, *libraries: str) -> None:
    os.sched_setaffinity(0, [int(cores.split(",")[WORLD.rank])])
    nbytes = int(size)
    for library in libraries:
        with {"Weftline": on_weftline, "mpi4py": on_mpi4py, "pyzmq": on_pyzmq}[library]() as exchange:
            if test == "latency":
                figure = seconds_per_exchange(exchange, (nbytes, nbytes), float(seconds)) / 2 * 1e9
            else:
                figure = nbytes / seconds_per_exchange(exchange, (nbytes, 1), float(seconds)) / 1e6
        if LEADS:
            print(library, figure)


if __name__ == "__main__":
    main(*sys.argv[1:])
