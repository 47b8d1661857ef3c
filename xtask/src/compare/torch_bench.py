"""One rank of a job on torch.distributed, which answers requests as yardstick.c does.

torch_bench.py BACK_END FOLDER CORE CORE THREADS, with YARDSTICK_RANK and YARDSTICK_RANKS. Each figure is calls a second.
"""

import functools
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

BACK_END, FOLDER, *CORES, _ = sys.argv[1:]
RANK, RANKS = int(os.environ["YARDSTICK_RANK"]), int(os.environ["YARDSTICK_RANKS"])
# Before any thread starts. Two ranks take a core each, and more share both.
os.sched_setaffinity(0, map(int, CORES[RANK : RANK + 1] if RANKS == 2 else CORES))

import torch
import torch.distributed as dist

BATCHES = 8
Tensor = Any
# One step, and the check of what the last has left.
Test = tuple[Callable[[], object], Callable[[], bool]]


def pattern(count: int, rank: int) -> Tensor:
    return (torch.arange(count, dtype=torch.int32) % 251 + rank).float()


def collective(name: str, size: int) -> Test:
    """`size` is the bytes of the longer tensor, unless that would leave a rank's block empty."""
    count = size // 4
    block = max(count // RANKS, 1)
    others = RANKS * (RANKS - 1) // 2
    if name == "broadcast":
        values = pattern(count, RANK)
        return lambda: dist.broadcast(values, 0), lambda: bool(values.equal(pattern(count, 0)))
    if name == "allreduce":
        values = pattern(count, RANK)
        dist.all_reduce(values)
        is_right = bool(values.equal(RANKS * pattern(count, 0) + others))
        # A sum in place would grow without end, but for one of zeros.
        values.zero_()
        return lambda: dist.all_reduce(values), lambda: is_right and not values.any()
    own, each = pattern(block, RANK), pattern(block, RANK).repeat(RANKS)
    gathered = torch.cat([pattern(block, rank) for rank in range(RANKS)])
    call, given, expected = {
        "allgather": (dist.all_gather_single, own, gathered),
        "reducescatter": (dist.reduce_scatter_single, each, RANKS * pattern(block, 0) + others),
        "alltoall": (dist.all_to_all_single, each, gathered),
    }[name]
    taken = torch.zeros_like(expected)
    return lambda: call(taken, given), lambda: bool(taken.equal(expected))


@functools.cache
def training(size: int) -> Test:
    """Tables of which a step reads a few rows, so that its time goes to their dense gradients."""

    def tables() -> Any:
        torch.manual_seed(0)
        return torch.nn.ModuleList(torch.nn.Embedding(size // 4 // 8 // 64, 64) for _ in range(8))

    class Model(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.tables = tables()

        def forward(self, rows: Tensor) -> Tensor:
            return sum(table(rows).square().mean() for table in self.tables)

    def trainer(model: Any, rows: Tensor) -> Callable[[], float]:
        optimizer = torch.optim.SGD(model.parameters(), lr=10)

        def step() -> float:
            optimizer.zero_grad()
            loss = model(rows)
            loss.backward()
            optimizer.step()
            return float(loss.detach())

        return step

    # Its first losses must be those of one process that has every rank's rows.
    step = trainer(torch.nn.parallel.DistributedDataParallel(Model()), torch.arange(8) + 4 * RANK)
    alone = trainer(Model(), torch.cat([torch.arange(8) + 4 * rank for rank in range(RANKS)]))
    losses = torch.tensor([step() for _ in range(4)]) / RANKS
    dist.all_reduce(losses)
    is_right = bool(losses.allclose(torch.tensor([alone() for _ in range(4)])))
    return step, lambda: is_right


def timed(step: Callable[[], object], times: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(times):
        step()
    # A root may have finished before the others.
    took = torch.tensor([time.perf_counter() - start], dtype=torch.float64)
    dist.all_reduce(took, dist.ReduceOp.MAX)
    return float(took)


def measure(step: Callable[[], object], budget: float) -> float:
    timed(step, 1)
    times = 1
    while (took := timed(step, times)) < budget / BATCHES:
        times *= 2
    samples = [took]
    while len(samples) < 3 or sum(samples) < budget:
        samples.append(timed(step, times))
    return times / statistics.median(samples)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group(BACK_END, f"file://{FOLDER}/store", rank=RANK, world_size=RANKS)
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(f"{FOLDER}/control")
        for request in control.makefile():
            test, size, budget = request.split()
            name = test.rpartition("-")[0]
            step, is_right = training(int(size)) if name == "ddp" else collective(name, int(size))
            rate = measure(step, float(budget))
            if not is_right():
                sys.exit(f"{test} of {size} bytes gave wrong data")
            del step, is_right
            control.sendall(f"{rate}\n".encode())
    dist.destroy_process_group()


main()
