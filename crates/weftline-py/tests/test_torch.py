"""Real PyTorch: tensors whose storage may move under a region, and the back end for torch.distributed."""

import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import PATIENCE
from weftline import Endpoint

COUNT = 4096


def resize_is_refused(tensor) -> None:
    for size in (0, 64 * tensor.nbytes):
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(size)


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, resize_is_refused])
def test_put_after_a_move_of_the_storage_lands_in_no_other_tensor(move) -> None:
    with Endpoint() as writer, Endpoint() as owner:
        pool = torch.zeros(2 * COUNT)
        first, region = owner.register(pool[:COUNT]), owner.register(pool[COUNT:])
        first.close()
        move(pool)
        others = [torch.zeros(2 * COUNT) for _ in range(50)]
        peer, back = writer.peer(owner.address), torch.zeros(COUNT)
        writer.put(peer, region.key, torch.ones(COUNT), timeout=PATIENCE)
        writer.get(peer, region.key, back, timeout=PATIENCE)
        assert back.sum() == COUNT and not any(other.any() for other in others)


def test_tensor_shares_its_regions_memory_and_keeps_it_afterwards() -> None:
    with Endpoint() as writer, Endpoint() as owner:
        pool = torch.zeros(COUNT)
        address, peer = pool.data_ptr(), writer.peer(owner.address)
        with owner.register(pool) as region:
            writer.put(peer, region.key, torch.ones(COUNT), timeout=PATIENCE)
        gc.collect()
        _others = [torch.zeros(COUNT) for _ in range(50)]
        assert (pool.data_ptr(), pool.sum()) == (address, COUNT)
        assert pool.resize_(64 * COUNT)[:COUNT].sum() == COUNT
        assert pool[:COUNT].share_memory_().sum() == COUNT


def run_job(folder, back_end, size, *steps):
    command = [sys.executable, Path(__file__).with_name("torch_job.py"), back_end, folder / "store"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "WEFTLINE_INTERFACES": "lo"}
    ranks = [subprocess.Popen([*command, str(rank), str(size), *steps], env=variables) for rank in range(size)]
    try:
        return [rank.wait(3 * PATIENCE) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_the_back_end_serves_each_kind_of_parallelism_and_outlives_a_rank(tmp_path) -> None:
    steps = "collectives_equal_gloos", "ranks_trade_tensors", "parallel_training_equals_training_alone"
    steps += "failures_name_their_ranks", "why_names_the_rank_that_has_not_come", "survivors_shrink_and_go_on"
    assert run_job(tmp_path, "weftline", 3, *steps) == [0, -signal.SIGKILL, 0]


def test_the_back_end_may_serve_one_kind_of_device(tmp_path) -> None:
    assert run_job(tmp_path, "cpu:weftline", 2, "ranks_trade_tensors") == [0, 0]


def test_a_group_joins_under_torchrun(tmp_path) -> None:
    program = "import weftline; group = weftline.Group.join(); group.barrier(); assert group.size == 2"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "--no-python", sys.executable, "-c", program]
    variables = os.environ | {"WEFTLINE_RENDEZVOUS": str(tmp_path), "WEFTLINE_INTERFACES": "lo"}
    subprocess.run(command, env=variables, check=True, timeout=2 * PATIENCE)


def test_model_and_optimizer_pass_whole_in_any_layout() -> None:
    def build():
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.BatchNorm2d(4)).to(torch.bfloat16)
        return model, torch.optim.Adam(model.parameters())

    (model, optimizer), (copy, copied_optimizer) = build(), build()
    model.to(memory_format=torch.channels_last)(torch.randn(2, 3, 5, 5, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    with Endpoint() as a, Endpoint() as b:
        for tensors in (dict(model.named_parameters()), model.state_dict(), optimizer.state_dict()):
            a.isend_tensors(a.peer(b.address), 1, tensors)
        b.recv_tensors(1, into=dict(copy.named_parameters()), timeout=PATIENCE)
        state, _ = b.recv_tensors(1, timeout=PATIENCE)
        copied_optimizer.load_state_dict(b.recv_tensors(1, timeout=PATIENCE)[0])
    assert all(map(torch.equal, model.parameters(), copy.parameters())) and copy[0].weight.requires_grad
    assert state["0.weight"].stride() == model[0].weight.stride() != copy[0].weight.stride()
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(copied_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def test_graph_that_saved_a_tensor_refuses_to_go_on_after_a_receive_into_it() -> None:
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    with Endpoint() as endpoint:
        endpoint.isend_tensors(endpoint.peer(endpoint.address), 1, torch.zeros(3))
        endpoint.recv_tensors(1, into=weight, timeout=PATIENCE)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
