"""PyTorch's way to move a GPU tensor without NCCL: copy it to the host, send it by gloo, copy it back.

Prints one row in the form of `weftline bench --json`. The host buffers are pinned and reused.
"""

import json
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as distributed
import torch.multiprocessing

ROUNDS = 8


def side(rank: int, size: int, meeting: str, device: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    tensor = torch.zeros(size, dtype=torch.uint8, device=device)
    host = torch.empty(size, dtype=torch.uint8, pin_memory=tensor.is_cuda)
    seconds = []
    for turn in range(1, ROUNDS + 1):
        if rank == 0:
            # Reading a byte back waits for the fill.
            tensor.fill_(turn)[-1].item()
        distributed.barrier()
        start = time.perf_counter()
        if rank == 0:
            distributed.send(host.copy_(tensor), 1)
        else:
            distributed.recv(host, 0)
            tensor.copy_(host)
        distributed.barrier()
        seconds.append(time.perf_counter() - start)
        if not (tensor == turn).all():
            raise RuntimeError(f"wrong data in round {turn}")
    if rank == 0:
        value = size / statistics.median(seconds[1:]) / 1e6
        print(json.dumps({"test": "gloo", "link": "tcp", "size": size, "value": value, "unit": "MB/s"}))
    distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(side, (int(sys.argv[1]), f"{folder}/meeting", sys.argv[2]), nprocs=2)
