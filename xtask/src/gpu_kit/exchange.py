"""Exchanges PyTorch tensors between two processes, checks them, and times that beside gloo.

Usage: exchange.py [DEVICE [MIB]]. CuPy's arrays are exchanged too, if CuPy is installed.
"""

import importlib.util
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import distributed, multiprocessing

import weftline

DATA, DONE = 1, 2
PATIENCE = 60
ROUNDS = 9


@dataclass
class Side:
    endpoint: weftline.Endpoint
    peer: weftline.Peer
    sends: bool
    device: str

    def random(self, seed: int, count: int, dtype: Any = torch.float32) -> Any:
        """The same values on both sides."""
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randint(1, 100, (count,), generator=generator, device=self.device).to(dtype)

    def move(self, buffer: Any) -> None:
        if self.sends:
            self.endpoint.send(self.peer, DATA, buffer, timeout=PATIENCE)
        else:
            self.endpoint.recv_into(buffer, DATA, timeout=PATIENCE)

    def check_move(self, expected: Any, wrap: Callable[[Any], Any] = lambda tensor: tensor) -> None:
        tensor = expected.clone() if self.sends else torch.zeros_like(expected)
        self.move(wrap(tensor))
        check_equal(tensor, expected)


def check_equal(found: Any, expected: Any) -> None:
    if not torch.equal(found, expected):
        raise RuntimeError(f"{(found != expected).sum()} of {found.numel()} values are wrong")


def swap(value: Any) -> Any:
    both = [None, None]
    distributed.all_gather_object(both, value)
    return both[1 - distributed.get_rank()]


def sizes_and_types(side: Side) -> None:
    for count in (0, 1, 1000, 70_001, 20_000_003):
        for dtype in (torch.uint8, torch.bfloat16, torch.float64):
            side.check_move(side.random(count, count, dtype))


def reused_memory(side: Side) -> None:
    for seed in range(4):
        side.check_move(side.random(seed, 8 << 20))
        torch.cuda.empty_cache()


def scattered_pages(side: Side) -> None:
    pages, page_bytes = 500, 32 << 10
    expected = side.random(1, pages * page_bytes, torch.uint8).view(pages, page_bytes)
    order = [page * 7 % pages for page in range(pages)]
    if side.sends:
        pieces = [(ours * page_bytes, theirs * page_bytes, page_bytes) for ours, theirs in enumerate(order)]
        side.endpoint.put(side.peer, swap(None), expected, pieces=pieces, notify=0, timeout=PATIENCE)
        return
    cache = torch.zeros_like(expected)
    with side.endpoint.register(cache, "w") as region:
        # A region waits for no stream, so its zeros must be there before its key is known.
        cache[-1, -1].item()
        swap(region.key)
        side.endpoint.notification(timeout=PATIENCE)
        check_equal(cache[order], expected)


def busy_stream(side: Side) -> None:
    """Each side's tensor is written late, on a stream of its own: the sender's with the values."""
    for count in (2, 1 << 20):
        expected, matrix = side.random(2, count), torch.ones(8192, 8192, device=side.device)
        tensor = torch.zeros_like(expected)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3 if side.sends else 9):
                matrix = matrix @ matrix
            tensor.copy_(expected if side.sends else -expected)
            side.move(tensor)
        torch.cuda.synchronize()
        check_equal(tensor, expected)


def array_interface(side: Side) -> None:
    side.check_move(
        side.random(3, 1 << 20),
        lambda tensor: SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__),
    )


def cupy_arrays(side: Side) -> None:
    import cupy

    expected = side.random(4, 1 << 20)
    array = cupy.from_dlpack(expected if side.sends else torch.zeros_like(expected)).copy()
    side.move(array)
    check_equal(torch.from_dlpack(array), expected)


def megabytes_a_second(side: Side, tensor: Any, move: Callable[[], None]) -> float:
    """The sender's figure. Each round ends with a word from the receiver."""
    seconds = []
    for turn in range(1, ROUNDS + 2):
        # Reading a byte back waits for the fill.
        tensor.fill_(turn if side.sends else 0)[-1].item()
        distributed.barrier()
        start = time.perf_counter()
        move()
        if side.sends:
            side.endpoint.recv(DONE, timeout=PATIENCE)
        else:
            side.endpoint.send(side.peer, DONE, b"")
        seconds.append(time.perf_counter() - start)
        check_equal(tensor, torch.full_like(tensor, turn))
    return float(tensor.numel() / statistics.median(seconds[1:]) / 1e6)


def beside_gloo(side: Side, size: int) -> str:
    tensor = torch.empty(size, dtype=torch.uint8, device=side.device)
    host = torch.empty(size, dtype=torch.uint8, pin_memory=tensor.is_cuda)

    def by_gloo() -> None:
        if side.sends:
            distributed.send(host.copy_(tensor), 1)
        else:
            distributed.recv(host, 0)
            tensor.copy_(host)

    ours = megabytes_a_second(side, tensor, lambda: side.move(tensor))
    theirs = megabytes_a_second(side, tensor, by_gloo)
    return f"{size >> 20} MiB at {ours:,.0f} MB/s, {ours / theirs:.2f}x gloo's {theirs:,.0f} MB/s"


def run(rank: int, meeting: str, device: str, size: int) -> None:
    distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    checks = [sizes_and_types, reused_memory, scattered_pages]
    if device == "cuda":
        checks += [busy_stream, array_interface] + [cupy_arrays] * bool(importlib.util.find_spec("cupy"))
    for link in ("shm", "tcp"):
        with weftline.Endpoint(links=link, interfaces="lo") as endpoint:
            side = Side(endpoint, endpoint.peer(swap(endpoint.address)), rank == 0, device)
            for check in checks:
                check(side)
                distributed.barrier()
            speed = beside_gloo(side, size)
            distributed.barrier()
        if side.sends:
            print(
                f"{link}: passed {', '.join(check.__name__ for check in checks)}\n{link}: {speed}", flush=True
            )
    distributed.destroy_process_group()


def main(device: str = "cuda", mebibytes: str = "256") -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(run, (f"{folder}/meeting", device, int(mebibytes) << 20), nprocs=2)


if __name__ == "__main__":
    main(*sys.argv[1:])
