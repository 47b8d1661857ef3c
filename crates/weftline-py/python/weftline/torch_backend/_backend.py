"""Each of PyTorch's collectives as one of a group's."""

from __future__ import annotations

import contextlib
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import Error, RanksMissingError
from .._group import Group, Meeting
from .._native import Endpoint, Handle
from ._holder import pass_calls_on
from ._work import Finisher, Loan, Tensor, Work

_OPS = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_OPS |= {"BAND": "and", "BOR": "or", "BXOR": "xor", "PREMUL_SUM": "sum"}
_REDUCTIONS = {getattr(dist.ReduceOp.RedOpType, theirs): ours for theirs, ours in _OPS.items()}
_PREMUL_SUM = dist.ReduceOp.RedOpType.PREMUL_SUM
_NAMES = "uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64 complex128 bool"
_DATATYPES = {getattr(torch, name): name for name in _NAMES.split()}


class _Process:
    """The one endpoint of a process, which is open while any of its back ends is."""

    def __init__(self) -> None:
        self.endpoint = Endpoint()
        # PyTorch keeps only the C++ half of a back end, and would let its methods be collected.
        self.users: set[Backend] = set()


_processes: dict[int, _Process] = {}


class _Store:
    def __init__(self, store: Any) -> None:
        self.set = store.set
        self._store = store

    def get(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.check([key]) else None


def create(options: Any, _backend_options: object) -> Backend:
    seconds = options.timeout.total_seconds()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    pass_calls_on()
    try:
        endpoint = (_processes.get(os.getpid()) or _processes.setdefault(os.getpid(), _Process())).endpoint
        place = options.group_rank, options.group_size
        group = Meeting(*place, store=_Store(options.store), job=attempt, timeout=seconds).join(endpoint)
    except Error as error:
        raise dist.DistBackendError(f"weftline: {error}") from error
    group.timeout = seconds
    return Backend(group)


def _only(tensors: list[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"weftline takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]


def _elements(tensor: Tensor, rows: list[int]) -> list[int] | None:
    """The counts of blocks that have so many rows each."""
    each = tensor.shape[1:].numel() * (1 if tensor.dtype in _DATATYPES else tensor.element_size())
    return [count * each for count in rows] or None


class Backend(torch._C._distributed_c10d.Backend):  # type: ignore[misc]
    """A call that is not asynchronous returns no Work, as NCCL's does not."""

    # PyTorch crashes if it reads one of these that a back end lacks.
    supports_splitting = supports_coalescing = supports_time_estimate = False
    supports_reconfigure = supports_window = False
    supports_shrinking = True

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)
        self.group = group
        self._ranks = group._ranks
        self._finisher = Finisher()
        self._sequence = 0
        self._last: list[Handle] = []
        # A send or a receive goes on though its Work is dropped.
        self._transfers: list[Work] = []
        self._most_transfers = 0
        self._process = _processes[os.getpid()]
        self._process.users.add(self)

    def getBackendName(self) -> str:
        return "weftline"

    @property
    def options(self) -> Any:
        return type(self).Options("weftline", timedelta(seconds=self.group.timeout or 0))

    def _start(
        self,
        kind: str,
        loan: Loan,
        given: Tensor | list[Tensor] | None,
        taken: Tensor | list[Tensor],
        options: Any,
        root: int = 0,
        counts: tuple[list[int] | None, list[int] | None] = (None, None),
    ) -> Handle:
        op = "sum"
        sample = taken if not isinstance(taken, list) else taken[0] if taken else given
        datatype = _DATATYPES.get(sample.dtype, "uint8")  # type: ignore[union-attr]
        if "reduce" in kind:
            reduce_op = options.reduceOp
            if sample.dtype not in _DATATYPES:  # type: ignore[union-attr]
                raise TypeError(f"weftline cannot reduce {sample.dtype}")  # type: ignore[union-attr]
            op = _REDUCTIONS[named := reduce_op.op]
            if named == _PREMUL_SUM:
                given = taken if given is None else given
                factor = reduce_op.factor
                scaled = [(each * factor).to(each.dtype) for each in (given if isinstance(given, list) else [given])]
                given = scaled if isinstance(given, list) else scaled[0]
        source = None if given is None else list(map(loan.read, given)) if isinstance(given, list) else loan.read(given)
        target = list(map(loan.write, taken)) if isinstance(taken, list) else loan.write(taken)
        seconds = options.timeout.total_seconds()
        self._sequence += 1
        try:
            return self._ranks.start(kind, datatype, source, target, op, root, *counts, seconds if seconds >= 0 else None)
        except Error as error:
            raise dist.DistBackendError(f"weftline: {error}") from error

    def _end(self, loan: Loan, handles: list[Handle], result: list[Tensor], options: Any) -> Work | None:
        if not options.asyncOp:
            loan.end(handles)
            return None
        self._last = handles
        work = Work(loan, handles, result, self._finisher)
        if loan.is_late:
            work.get_future()
        return work

    def _one(self, kind: str, given: Any, taken: Any, result: list[Tensor], options: Any, *more: Any) -> Work | None:
        loan = Loan()
        return self._end(loan, [self._start(kind, loan, given, taken, options, *more)], result, options)

    def _many(self, kind: str, given: list[Any], taken: list[Any], result: list[Tensor], options: Any) -> Work | None:
        loan = Loan()
        handles = [self._start(kind, loan, *pair, options) for pair in zip(given, taken, strict=True)]
        return self._end(loan, handles, result, options)

    def barrier(self, options: Any) -> Work | None:
        return self._one("barrier", None, torch.empty(0, device="cpu"), [], options)

    def monitored_barrier(self, options: Any, wait_all_ranks: bool = False) -> None:
        try:
            self._start("barrier", Loan(), None, torch.empty(0, device="cpu"), options).wait()
        except RanksMissingError as error:
            # It begins with the words that scripts written for Gloo look for.
            missing = ", ".join(map(str, error.ranks[: None if wait_all_ranks else 1]))
            words = f"timed out in monitoredBarrier. Rank{'s' * wait_all_ranks} {missing} failed to pass monitoredBarrier"
            if self.group.rank != 0:
                words = "successfully reached monitoredBarrier, but received errors while waiting for send/recv from rank 0"
            raise dist.DistBackendError(f"Rank {self.group.rank} {words}. weftline: {error}") from error
        except Error as error:
            raise dist.DistBackendError(f"weftline: {error}") from error

    def broadcast(self, tensors: list[Tensor], options: Any) -> Work | None:
        return self._one("broadcast", None, _only(tensors), tensors, options, options.rootRank)

    def allreduce(self, tensors: list[Tensor], options: Any) -> Work | None:
        if _only(tensors).is_sparse:
            return self.allreduce_sparse(tensors, options)
        return self._one("all_reduce", None, tensors[0], tensors, options)

    def allreduce_sparse(self, tensors: list[Tensor], options: Any) -> Work | None:
        """It gathers every rank's entries, whose number it must first learn, and so it blocks."""
        if options.reduceOp.op != dist.ReduceOp.SUM:
            raise ValueError("weftline reduces sparse tensors only by their sum")
        tensor, loan = _only(tensors), Loan()
        own = tensor.coalesce()
        counts = torch.empty(self.group.size, dtype=torch.int64, device="cpu")
        loan.end([self._start("all_gather", loan, torch.tensor([own._nnz()], device="cpu"), counts, options)])
        parts = own.indices().T, own.values()
        wholes = [part.new_empty(int(counts.sum()), *part.shape[1:]) for part in parts]
        blocks = [list(whole.split(counts.tolist())) for whole in wholes]
        loan.end([self._start("all_gather", loan, *pair, options) for pair in zip(parts, blocks, strict=True)])
        with torch.no_grad():
            tensor.copy_(torch.sparse_coo_tensor(wholes[0].T, wholes[1], tensor.shape, check_invariants=True).coalesce())
        return self._end(loan, [], tensors, options)

    def allreduce_coalesced(self, tensors: list[Tensor], options: Any) -> Work | None:
        return self._many("all_reduce", [None] * len(tensors), tensors, tensors, options)

    def reduce(self, tensors: list[Tensor], options: Any) -> Work | None:
        return self._one("reduce", None, _only(tensors), tensors, options, options.rootRank)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Work | None:
        return self._one("all_gather", _only(inputs), _only(outputs), outputs[0], options)

    def all_gather_single(self, output: Tensor, given: Tensor, options: Any) -> Work | None:
        return self._one("all_gather", given, output, [output], options)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Work | None:
        blocks = [list(each) for each in zip(*outputs, strict=True)]
        return self._many("all_gather", inputs, blocks, [block for each in outputs for block in each], options)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> Work | None:
        return self._many("all_gather", inputs, outputs, outputs, options)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Work | None:
        blocks = _only(outputs) if outputs else []
        return self._one("gather", _only(inputs), blocks, blocks, options, options.rootRank)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any) -> Work | None:
        blocks = _only(inputs) if inputs else []
        return self._one("scatter", blocks, _only(outputs), outputs, options, options.rootRank)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any) -> Work | None:
        return self._one("reduce_scatter", _only(inputs), _only(outputs), outputs, options)

    def reduce_scatter_single(self, output: Tensor, given: Tensor, options: Any) -> Work | None:
        return self._one("reduce_scatter", given, output, [output], options)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> Work | None:
        return self._many("reduce_scatter", inputs, outputs, outputs, options)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> Work | None:
        return self._one("all_to_all", inputs, outputs, outputs, options)

    def all_to_all_single(
        self, output: Tensor, given: Tensor, output_rows: list[int], input_rows: list[int], options: Any
    ) -> Work | None:
        counts = _elements(given, input_rows), _elements(output, output_rows)
        return self._one("all_to_all", given, output, [output], options, 0, counts)

    def _transfer(self, loan: Loan, handle: Handle, tensors: list[Tensor]) -> Work:
        if len(self._transfers) >= self._most_transfers:
            self._transfers = [work for work in self._transfers if not work.is_completed()]
            self._most_transfers = 2 * len(self._transfers)
        # Its future has a thread of its own, since transfers end in any order.
        self._transfers.append(Work(loan, [handle], tensors, None, self.group.timeout))
        return self._transfers[-1]

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Work:
        loan = Loan()
        return self._transfer(loan, self._ranks.send(to, tag, loan.read(_only(tensors))), tensors)

    def recv(self, tensors: list[Tensor], source: int | None, tag: int) -> Work:
        loan = Loan()
        return self._transfer(loan, self._ranks.recv(source, tag, loan.write(_only(tensors))), tensors)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def shrink(self, excluded: list[int], _flags: int = 0, _options: object = None) -> Backend:
        origins = self.group.job_ranks()
        try:
            group = self.group.shrink()
        except Error as error:
            raise dist.DistBackendError(f"weftline: {error}") from error
        lost = [rank for rank, origin in enumerate(origins) if origin not in set(group.job_ranks())]
        if lost != sorted(excluded):
            raise dist.DistBackendError(f"weftline: the ranks that are lost are {lost}, and not {excluded}")
        return Backend(group)

    def set_timeout(self, timeout: timedelta) -> None:
        self.group.timeout = timeout.total_seconds()

    def _set_sequence_number_for_group(self) -> None:
        pass

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence

    def abort(self) -> None:
        self.group.abort()
        self.shutdown()

    def shutdown(self) -> None:
        with contextlib.suppress(dist.DistBackendError):
            Loan().end(self._last)
        self._last, self._transfers = [], []
        self._finisher.stop()
        self._process.users.discard(self)
        if not self._process.users and self._process is _processes.get(os.getpid()):
            with contextlib.suppress(Error):
                _processes.pop(os.getpid()).endpoint.close()
