"""Keeps the memory of a PyTorch tensor for as long as a region covers it.

A reference to a tensor does not: `resize_()` and `share_memory_()` give its storage new memory, and free the old.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any, NoReturn

_MOVERS = ("_share_fd_cpu_", "_share_filename_cpu_")
_holds: weakref.WeakValueDictionary[tuple[int, int], object] = weakref.WeakValueDictionary()


def hold(buffer: object) -> object:
    """What keeps the memory of `buffer` until it is dropped, if that is a tensor."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not isinstance(buffer, torch.Tensor):
        return None
    storage = buffer.untyped_storage()
    is_host = storage.device.type == "cpu"
    if storage.nbytes() == 0 or (is_host and storage.is_shared()):
        return None
    name = (storage._cdata, storage.data_ptr())
    held = _holds.get(name)
    if held is None:
        held = _holds[name] = _Owner(torch, storage) if hasattr(storage, "_swap_data_ptr_") else _Pin(torch, storage)
    return held


def _bytes_of(torch: Any, storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _Owner:
    """Takes the memory over, and leaves the storage a reference to it."""

    def __init__(self, torch: Any, storage: Any) -> None:
        self._storage = storage
        self._kept, self._empty = (torch.UntypedStorage(0, device=storage.device) for _ in range(2))
        self._kept._swap_data_ptr_(storage)
        storage._swap_data_ptr_(torch.from_dlpack(_bytes_of(torch, self._kept)).untyped_storage())

    def __del__(self) -> None:
        if self._storage.data_ptr() == self._kept.data_ptr():
            self._storage._swap_data_ptr_(self._kept)
            # The reference is now to its own holder.
            self._kept._swap_data_ptr_(self._empty)


def _refuse(*_: object) -> NoReturn:
    raise BufferError("the tensor cannot be moved while a Weftline region covers it")


class _Pin:
    """Older releases cannot hand memory over, so the storage is kept from moving."""

    def __init__(self, torch: Any, storage: Any) -> None:
        self._storage = storage
        if storage.device.type == "cpu":
            # What NumPy has seen is never resized.
            _bytes_of(torch, storage).numpy()
        vars(storage).update(dict.fromkeys(_MOVERS, _refuse))

    def __del__(self) -> None:
        for name in _MOVERS:
            vars(self._storage).pop(name, None)
