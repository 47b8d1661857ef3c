"""Reaching our Work through the one that PyTorch hands to the caller.

PyTorch wraps the Work of a Python back end in a holder that passes on only `wait` and `get_future`. Left so, a loop on
`is_completed` would never end, and `dist.recv` from any rank would fail. DDP's logs do not ask a back end its name either.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any

import torch
import torch.distributed as dist

_probe = threading.local()


def answer_probe(work: Any) -> Any:
    """For `get_future`: the future to return, if the call only asks who is there."""
    found = getattr(_probe, "found", None)
    if found is None:
        return None
    found.append(work)
    return torch.futures.Future()


def _held(holder: Any) -> Any:
    _probe.found = found = list[Any]()
    # Some Works of other back ends have no future.
    with contextlib.suppress(RuntimeError):
        holder.get_future()
    _probe.found = None
    return found[0] if found else None


def _pass_on(name: str) -> None:
    own = getattr(dist.Work, name)

    def method(holder: Any) -> Any:
        work = _held(holder)
        return own(holder) if work is None else getattr(work, name)()

    setattr(dist.Work, name, functools.wraps(own)(method))


def _name_in_logs() -> None:
    model_type: Any = torch.nn.parallel.DistributedDataParallel
    own = model_type._get_ddp_logging_data

    @functools.wraps(own)
    def logging_data(model: Any) -> dict[str, Any]:
        data: dict[str, Any] = own(model)
        if data.get("backend_name") == "custom" and dist.get_backend(model.process_group) == "weftline":
            data["backend_name"] = "weftline"
        return data

    model_type._get_ddp_logging_data = logging_data


@functools.cache
def pass_calls_on() -> None:
    for name in "is_completed", "_source_rank", "result":
        _pass_on(name)
    _name_in_logs()
