"""PyTorch's view of operations that are under way."""

from __future__ import annotations

import contextlib
import queue
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import Error
from .._native import Handle
from ._holder import answer_probe

Tensor = Any


class Loan:
    """The tensors of one operation, and the copies that stand in for those which are not contiguous."""

    __slots__ = ("copies", "is_late")

    def __init__(self) -> None:
        self.copies: list[tuple[Tensor, Tensor]] = []
        # The result reaches the tensors only once someone has waited.
        self.is_late = False

    def read(self, tensor: Tensor) -> object:
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        if tensor.is_cpu:
            return tensor.data_ptr(), tensor.nbytes, tensor
        self.is_late = True
        return tensor.detach().reshape(-1).view(torch.uint8)

    def write(self, tensor: Tensor) -> object:
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            original, tensor = tensor, tensor.detach().resolve_conj().resolve_neg().contiguous()
            self.copies.append((original, tensor))
            self.is_late = True
        return self.read(tensor)

    def end(self, handles: list[Handle], timeout: float | None = None) -> int | None:
        """Returns the rank that a receive has heard from."""
        source = None
        try:
            for handle in handles:
                source = handle.wait(timeout)
        except Error as error:
            raise dist.DistBackendError(f"weftline: {error}") from error
        for original, copy in self.copies:
            with torch.inference_mode(original.is_inference()):
                original.data.copy_(copy)
        self.copies.clear()
        return source


class Work(dist.Work):  # type: ignore[misc]
    """A `limit` is the seconds that a wait may take, for an operation that has no timeout of its own."""

    def __init__(
        self,
        loan: Loan,
        handles: list[Handle],
        result: list[Tensor],
        finisher: Finisher | None,
        limit: float | None = None,
    ) -> None:
        super().__init__()
        self._loan, self._handles, self._result = loan, handles, result
        self._finisher, self._limit = finisher, limit
        self._ending = threading.Lock()
        self._future: Any = None
        self._source: int | None = None

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        seconds = timeout.total_seconds()
        if not self._ending.acquire(timeout=seconds if seconds > 0 else -1):
            raise dist.DistBackendError("weftline: the operation timed out")
        try:
            self._source = self._loan.end(self._handles, seconds if seconds > 0 else self._limit)
        finally:
            self._ending.release()
        return True

    def is_completed(self) -> bool:
        if not all(handle.done() for handle in self._handles):
            return False
        with contextlib.suppress(dist.DistBackendError):
            self.wait()
        return True

    def _source_rank(self) -> int | None:
        return self._source

    def result(self) -> list[Tensor]:
        return self._result

    def get_future(self) -> Any:
        if (unused := answer_probe(self)) is not None:
            return unused
        if self._future is None:
            devices = list({tensor.device for tensor in self._result if not tensor.is_cpu})
            ended = torch.futures.Future(devices=devices)
            # An exception that a Python future is given reaches C++ as a value, unless a callback raises it.
            self._future = ended.then(lambda _: self.wait() and self._result)
            (self._finisher or Finisher()).add(self, ended, is_last=self._finisher is None)
        return self._future


class Finisher:
    """Completes futures, in order, while the caller computes."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Work, Any] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def add(self, work: Work, ended: Any, is_last: bool) -> None:
        self._queue.put((work, ended))
        if is_last:
            self._queue.put(None)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="weftline futures", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        for work, ended in iter(self._queue.get, None):
            with contextlib.suppress(dist.DistBackendError):
                work.wait()
            ended.set_result(None)
            del work, ended

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._queue.put(None)
            if thread is not threading.current_thread():
                thread.join()
