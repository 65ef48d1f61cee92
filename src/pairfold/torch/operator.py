"""Running a spec on tensors, directly or as an operator that PyTorch's tracers can record."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..backends import engine, reference
from ..backends.devices import run_on_host_arrays, warn_once
from ..formula.node import Kind
from ..plan.ranges import BlockMask
from ..reductions.reduction import parse


class TorchNamespace:
    """The reference back end's array namespace, on any device."""

    def __init__(self, precision: str, device: torch.device) -> None:
        self.dtypes = {Kind.FLOAT: getattr(torch, precision), Kind.INT: torch.int64, Kind.BOOL: torch.bool}
        self.device, self.largest = device, torch.finfo(self.dtypes[Kind.FLOAT]).max

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def convert(self, x: Any, kind: Kind) -> torch.Tensor:
        return torch.as_tensor(x, dtype=self.dtypes[kind]).to(self.device)

    def to_float(self, x: torch.Tensor) -> torch.Tensor:
        return self.convert(x, Kind.FLOAT)

    def arange(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self.device)

    def zeros(self, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
        return like.new_zeros(shape)

    def sort_order(self, x: torch.Tensor) -> torch.Tensor:
        return torch.argsort(x, dim=-2, stable=True)

    def take_along_axis(self, x: torch.Tensor, order: torch.Tensor, axis: int) -> torch.Tensor:
        return x.gather(axis, order)


def _device(arrays: Sequence[torch.Tensor]) -> torch.device:
    """Numbers, and like them any parameter, may stay on the CPU beside points on another device."""
    devices = {x.device for x in arrays if not x.is_cpu or x.shape[-3:-1] != (1, 1)}
    if len(devices) > 1:
        raise ValueError(f"the tensors are on different devices, {' and '.join(sorted(map(str, devices)))}; use .to()")
    return devices.pop() if devices else torch.device("cpu")


def _as_numpy(x: torch.Tensor) -> Any:
    if x.dtype == torch.bfloat16:
        return x.detach().resolve_neg().view(torch.int16).numpy().view("V2")
    return x.numpy(force=True)


def _evaluate_with_torch(device: torch.device, spec: str, inputs: Sequence[Any], mask: BlockMask | None) -> list[Any]:
    reduction = parse(spec)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        outputs = reference.run(reduction, inputs, mask, TorchNamespace(reduction.precision, device))
    return [output.contiguous() for output in outputs]


def run(spec: str, backend: str, device_id: int, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if backend != "reference" and all(x.is_cpu for x in arrays):
        return [
            torch.from_numpy(x) for x in run_on_host_arrays(spec, [_as_numpy(x) for x in arrays], backend, device_id)
        ]
    count = len(parse(spec).inputs)
    device = _device(arrays[:count])
    if backend != "reference":
        warn_once(f"pairfold has no compiled kernels for {device.type} tensors, and uses slower array operations")

    def zeros(shape: Sequence[int], dtype: str) -> torch.Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)

    arguments = [*[x.detach() for x in arrays[:count]], *map(_as_numpy, arrays[count:])]
    return engine.run(spec, arguments, functools.partial(_evaluate_with_torch, device), zeros)


def _run_contiguous(spec: str, backend: str, device_id: int, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """An operator's outputs must be laid out as `_shapes_only` says, and alias nothing."""
    outputs = run(spec, backend, device_id, arrays)
    return [x.clone(memory_format=torch.contiguous_format) for x in outputs] if parse(spec).like else outputs


def _shapes_only(spec: str, backend: str, device_id: int, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    reduction = parse(spec)
    dtypes = [torch.int64 if kind is Kind.INT else getattr(torch, reduction.precision) for _, kind in reduction.outputs]
    shapes, device = reduction.output_shapes([x.shape for x in arrays]), _device(arrays[: len(reduction.inputs)])
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes)]


torch.library.define("pairfold::reduce", "(str spec, str backend, int device_id, Tensor[] arrays) -> Tensor[]")
torch.library.impl("pairfold::reduce", "CompositeExplicitAutograd", _run_contiguous)
torch.library.register_fake("pairfold::reduce", _shapes_only)


def is_traced(arrays: Sequence[torch.Tensor]) -> bool:
    """Whether something records operators, or these tensors stand for others."""
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    return any(type(x) is not torch.Tensor and type(x) is not torch.nn.Parameter for x in arrays)


def run_or_record(spec: str, backend: str, device_id: int, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if is_traced(arrays):
        return torch.ops.pairfold.reduce(spec, backend, device_id, list(arrays))  # type: ignore[no-any-return]
    return run(spec, backend, device_id, arrays)
