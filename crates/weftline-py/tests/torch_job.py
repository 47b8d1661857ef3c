"""One rank of a job on the back end for PyTorch, for test_torch.py. It never imports weftline."""

import copy
import gc
import os
import re
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor


def collectives_equal_gloos():
    def results(group):
        torch.manual_seed(rank)
        sums = [torch.randint(9, (50, 700)).to(dtype) for dtype in (torch.int64, torch.bfloat16, torch.complex64)]
        works = [dist.all_reduce(each, group=group, async_op=True) for each in sums]
        sparse = torch.eye(4)[rank:].sum(0).to_sparse()
        dist.all_reduce(sparse, group=group)
        blocks = [torch.empty(3) for _ in range(size)]
        dist.all_gather(blocks, torch.randn(3), group=group)
        traded = torch.empty(size * (rank + 1), 2)
        rows = [to + 1 for to in range(size)]
        dist.all_to_all_single(traded, torch.randn(sum(rows), 2), [rank + 1] * size, rows, group=group)
        objects = [None] * size
        dist.all_gather_object(objects, {"rank": rank}, group=group)
        assert objects == [{"rank": each} for each in range(size)]
        for work in works:
            work.wait()
        return [*sums, sparse.to_dense(), *blocks, traded]

    group = dist.new_group()
    gc.collect()
    torch.testing.assert_close(results(group), results(dist.new_group(backend="gloo")), rtol=0, atol=0)
    # Gloo takes no notice of strides.
    strided = torch.full((8, 2), rank)
    dist.broadcast(strided[:, 0], 1)
    assert strided.tolist() == [[1, rank]] * 8
    work = dist.all_reduce(torch.ones(1), async_op=True)
    assert work.get_future().wait()[0] == size


def ranks_trade_tensors():
    taken = torch.zeros(300, 2000).T
    operations = [dist.P2POp(dist.irecv, taken, (rank - 1) % size)]
    operations.append(dist.P2POp(dist.isend, torch.full(taken.shape, float(rank)), (rank + 1) % size))
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert (taken == (rank - 1) % size).all()
    if rank == 0:
        assert {dist.recv(torch.empty(1)) for _ in range(1, size)} == set(range(1, size))
    else:
        work = dist.isend(torch.ones(1), 0)
        while not work.is_completed():
            pass
    dist.monitored_barrier()


def model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(size)))


def trained(network, inputs):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        network(inputs).square().mean().backward()
        optimizer.step()
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in network.parameters()]


def parallel_training_equals_training_alone():
    network, mesh = model(), init_device_mesh("cpu", (size,))
    inputs = torch.randn(size, 4, 16)
    expected = trained(copy.deepcopy(network), inputs)
    replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(network), bucket_cap_mb=0.001)
    torch.testing.assert_close(trained(replicated, inputs[rank]), expected)
    assert replicated._get_ddp_logging_data()["backend_name"] == dist.get_backend()
    torch.testing.assert_close(trained(fully_shard(copy.deepcopy(network), mesh=mesh), inputs[rank]), expected)

    stage, batch = model()[rank], inputs.reshape(-1, 16)
    schedule = ScheduleGPipe(PipelineStage(stage, rank, size, torch.device("cpu")), size, nn.functional.mse_loss)
    schedule.step(*[batch][: rank == 0], target=torch.zeros_like(batch) if rank == size - 1 else None)
    network(batch).square().mean().backward()
    torch.testing.assert_close(stage[0].weight.grad, network[rank][0].weight.grad)

    whole = torch.arange(36.0 * size).reshape(6 * size, 6)
    spread = distribute_tensor(whole, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    assert (spread @ spread.T).redistribute(mesh, [Replicate()]).to_local().equal(whole @ whole.T)
    assert functional.all_reduce(torch.ones(2), "avg", mesh).equal(torch.ones(2))


def failures_name_their_ranks():
    with pytest.raises(dist.DistBackendError, match=r"\(1 float32, sum\).*\(2 float32|\(2 float32, sum\).*\(1 float32"):
        dist.all_reduce(torch.ones(1 + (rank == 0)), group=dist.new_group())
    with pytest.raises(RuntimeError, match="called barrier"):
        group = dist.new_group()
        work = dist.barrier(group, async_op=True) if rank else dist.all_reduce(torch.ones(1), group=group, async_op=True)
        work.get_future().wait()
    group = dist.new_group()
    if rank != 1:
        with pytest.raises(dist.DistBackendError, match=r"since rank 1 \(on \S+\) did not arrive"):
            dist.monitored_barrier(group, timedelta(seconds=1))
    dist.barrier()


def why_names_the_rank_that_has_not_come():
    dist.barrier()
    if rank == 1:
        command = ["weftline", "why", str(os.getpid())]
        wanted = r"all_reduce \d+ waits for rank 1 on host \S+, which last called Weftline .* Ranks 0 and 2 have been"
        assert any(re.search(wanted, subprocess.check_output(command, text=True)) for _ in range(10))
    dist.all_reduce(torch.ones(1000))


def survivors_shrink_and_go_on():
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 1 .* is gone"):
        dist.all_reduce(torch.ones(1))
    group, count = dist.shrink_group([1]), torch.ones(1)
    dist.all_reduce(count, group=group)
    assert count == dist.get_world_size(group) == size - 1


back_end, store, rank, size = *sys.argv[1:3], *map(int, sys.argv[3:5])
torch.set_num_threads(1)
dist.init_process_group(back_end, f"file://{store}", rank=rank, world_size=size, timeout=timedelta(seconds=60))
for name in sys.argv[5:]:
    globals()[name]()
dist.destroy_process_group()
