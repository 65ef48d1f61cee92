"""`pykeops.torch.utils`: dense references."""

from __future__ import annotations

from typing import Any

import torch

from .. import torch as binding
from ..lazy.library import Array
from .dense import log_kernel, squared_distances, tools

__all__ = ["is_on_device", "squared_distances", "torch_kernel", "torchtools"]


def is_on_device(x: torch.Tensor) -> bool:
    """Whether the tensor is on a CUDA device."""
    return x.device.type == "cuda"


def torch_kernel(x: Array, y: Array, s: Any, kernel: str) -> Array:
    """The dense matrix of a "gaussian", "laplacian", "cauchy" or "inverse_multiquadric" kernel of scale `s`."""
    return log_kernel(x, y, s, kernel, torch).exp()


def _dtype(dtype: Any) -> Any:
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


torchtools = tools(
    torch,
    binding,
    arraytype=torch.Tensor,
    copy=torch.clone,
    contiguous=torch.Tensor.contiguous,
    size=torch.numel,
    numpy=lambda x: x.numpy(force=True),
    permute=torch.Tensor.permute,
    long=torch.Tensor.long,
    device=lambda x: getattr(x, "device", None),
    array=lambda x, dtype, device=None: torch.tensor(x, dtype=_dtype(dtype), device=device),
    zeros=lambda shape, dtype, device=None: torch.zeros(shape, dtype=_dtype(dtype), device=device),
    eye=lambda n, dtype, device=None: torch.eye(n, dtype=_dtype(dtype), device=device),
)
