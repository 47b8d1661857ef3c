"""Real PyTorch tensors, whose storage may move under a region."""

import gc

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
