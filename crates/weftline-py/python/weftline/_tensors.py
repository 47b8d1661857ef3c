"""Turns tensors and state dicts into bytes and descriptions, and back. No bytes are copied for a dense tensor.

How the tensors are nested travels as JSON, in which each node is a pair of its kind and its content.
"""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ._errors import InvalidError

_SCALARS = (type(None), bool, int, float, str)


class Spec(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[int]
    # The axes as they lie in memory, from the outermost.
    order: Sequence[int]


def _is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_array(value: object) -> bool:
    return any(isinstance(value, getattr(sys.modules.get(name), "ndarray", ())) for name in ("numpy", "cupy"))


def _spec_of(name: str, tensor: Any) -> Spec:
    if _is_torch(tensor):
        if tensor.layout != sys.modules["torch"].strided or tensor.is_quantized or tensor.is_meta:
            raise InvalidError(f"tensor {name!r} is sparse, quantized or has no memory")
        dtype, strides = str(tensor.dtype).removeprefix("torch."), tensor.stride()
    elif tensor.dtype.kind in "biufcmM" or (tensor.dtype.kind == "V" and "float" in tensor.dtype.name):
        dtype, strides = tensor.dtype.name, tensor.strides
    else:
        raise InvalidError(f"array {name!r} is of {tensor.dtype}, and only numbers and times can be sent")
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
    return Spec(name, dtype, list(tensor.shape), order)


def _bytes_of(tensor: Any, order: Sequence[int]) -> Any:
    """Its own bytes, if it is dense with its axes in this order. Otherwise None."""
    if 0 in tensor.shape:
        return bytearray()
    if _is_torch(tensor):
        turned = tensor.detach().permute(list(order))
        is_plain = turned.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        return turned.as_strided([turned.numel()], [1]).view(sys.modules["torch"].uint8) if is_plain else None
    turned = tensor.transpose(list(order))
    return turned.reshape(-1).view("uint8") if turned.flags.c_contiguous and tensor.dtype.isnative else None


def _allocate(spec: Spec, library: str, device: object) -> Any:
    module: Any = importlib.import_module(library)
    shape = [spec.shape[axis] for axis in spec.order]
    back = sorted(range(len(shape)), key=spec.order.__getitem__)
    if library == "torch":
        dtype = vars(module).get(spec.dtype)
        if isinstance(dtype, module.dtype):
            return module.empty(shape, dtype=dtype, device=device).permute(back)
    elif _is_numpy_type(spec.dtype):
        return module.empty(shape, spec.dtype).transpose(back)
    raise InvalidError(f"tensor {spec.name!r} is of {spec.dtype!r}, which {library} lacks")


def _is_numpy_type(name: str) -> bool:
    try:
        return bool(importlib.import_module("numpy").dtype(name).name == name)
    except (TypeError, ValueError, SyntaxError):
        return False


def _twin(tensor: Any, spec: Spec) -> Any:
    """New, dense memory of the same library and device."""
    if _is_torch(tensor):
        return _allocate(spec, "torch", tensor.device)
    return _allocate(spec, "cupy" if hasattr(tensor, "__cuda_array_interface__") else "numpy", None)


def _copy(source: Any, into: Any) -> None:
    if _is_torch(into):
        into.detach().copy_(source.detach())
    else:
        into[...] = source


def _walk(value: object, name: str, visit: Callable[[str, Any], int]) -> list[Any]:
    """Visits each tensor, and returns how they are nested."""

    def inner(key: object, item: object) -> list[Any]:
        if not isinstance(key, _SCALARS):
            raise TypeError(f"{name or 'the state dict'} has a key of {type(key).__name__}")
        return _walk(item, f"{name}.{key}" if name else str(key), visit)

    if _is_torch(value) or _is_array(value):
        return ["torch" if _is_torch(value) else "numpy", visit(name, value)]
    if isinstance(value, Mapping):
        return ["dict", [[key, inner(key, item)] for key, item in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [inner(*each) for each in enumerate(value)]]
    if isinstance(value, getattr(sys.modules.get("numpy"), "generic", ())):
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, _SCALARS):
        return ["value", value]
    raise TypeError(f"{name or 'it'} is a {type(value).__name__}, and no tensor, dict, list, number or string")


def flatten(tensors: object) -> tuple[list[Spec], str, list[Any]]:
    """The descriptions, the nesting and the bytes of what is to be sent."""
    specs: list[Spec] = []
    buffers: list[Any] = []

    def visit(name: str, tensor: Any) -> int:
        spec = _spec_of(name, tensor)
        if (buffer := _bytes_of(tensor, spec.order)) is None:
            _copy(tensor, dense := _twin(tensor, spec))
            buffer = _bytes_of(dense, spec.order)
        specs.append(spec)
        buffers.append(buffer)
        return len(specs) - 1

    return specs, json.dumps(_walk(tensors, "", visit)), buffers


def _build(node: Any, tensor: Callable[[str, int], Any]) -> Any:
    kind, content = node
    if kind == "dict":
        return {key: _build(item, tensor) for key, item in content}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_build(item, tensor) for item in content)
    return content if kind == "value" else tensor(kind, content)


def _nesting(specs: list[Spec], note: str) -> tuple[Any, dict[int, str]]:
    """The sender's, and each tensor's library. Rust and C say neither."""
    libraries: dict[int, str] = {}
    try:
        nesting = json.loads(note)
        _build(nesting, lambda library, index: libraries.setdefault(index, library))
        if list(libraries) == list(range(len(specs))) and {*libraries.values()} <= {"torch", "numpy"}:
            return nesting, libraries
    except (ValueError, TypeError, RecursionError):
        pass
    libraries = {index: "numpy" if _is_numpy_type(spec.dtype) else "torch" for index, spec in enumerate(specs)}
    if [spec.name for spec in specs] == [""]:
        return [libraries[0], 0], libraries
    return ["dict", [[spec.name, [libraries[index], index]] for index, spec in enumerate(specs)]], libraries


class Room:
    """Where one message goes: into the tensors that are given, or new ones."""

    def __init__(self, into: object, device: object) -> None:
        if into is not None and device is not None:
            raise InvalidError("tensors that are given have their device already")
        self._device = device
        self._given: dict[str, list[Any]] | None = None
        if into is not None:
            given = self._given = {}

            def note(name: str, tensor: Any) -> int:
                given.setdefault(name, []).append(tensor)
                return 0

            _walk(into, "", note)

    def _match(self, specs: list[Spec], given: dict[str, list[Any]]) -> list[Any]:
        left = {name: iter(tensors) for name, tensors in given.items()}
        matched = []
        for sent in specs:
            if (tensor := next(left.get(sent.name, iter(())), None)) is None:
                raise InvalidError(f"tensor {sent.name!r} was sent, and there is none to receive it into")
            ours = _spec_of(sent.name, tensor)
            if (sent.dtype, sent.shape) != (ours.dtype, ours.shape):
                raise InvalidError(
                    f"tensor {sent.name!r} was sent as {sent.dtype} {tuple(sent.shape)}, "
                    f"and is {ours.dtype} {tuple(ours.shape)} here"
                )
            if not getattr(getattr(tensor, "flags", None), "writeable", True):
                raise InvalidError(f"array {sent.name!r} is read-only, and would be written")
            matched.append(tensor)
        for name, rest in left.items():
            if next(rest, None) is not None:
                raise InvalidError(f"tensor {name!r} was not sent")
        return matched

    def make(self, described: list[tuple[str, str, list[int], bytes]], note: str) -> list[Any]:
        """The memory for each tensor's bytes."""
        specs = [Spec(*each) for each in described]
        self._nesting, libraries = _nesting(specs, note)
        if self._given is None:
            self._tensors = [
                _allocate(spec, libraries[index] if self._device is None else "torch", self._device)
                for index, spec in enumerate(specs)
            ]
        else:
            self._tensors = self._match(specs, self._given)
        self._landings = [
            _twin(tensor, spec) if _bytes_of(tensor, spec.order) is None else tensor
            for tensor, spec in zip(self._tensors, specs, strict=True)
        ]
        return [_bytes_of(tensor, spec.order) for tensor, spec in zip(self._landings, specs, strict=True)]

    def finish(self) -> Any:
        """What was sent, once the bytes have come."""
        for tensor, landing in zip(self._tensors, self._landings, strict=True):
            if landing is not tensor:
                _copy(landing, tensor)
            elif self._given is not None and _is_torch(tensor) and not tensor.is_inference():
                # A graph that has saved the old values must refuse to go on.
                sys.modules["torch"].autograd.graph.increment_version(tensor)
        return _build(self._nesting, lambda _, index: self._tensors[index])
