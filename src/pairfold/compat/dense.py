"""What the two `utils` modules share: dense formulas that KeOps's tutorials compare against, and the array tools."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..lazy.library import Array

Entry = TypeVar("Entry")


class Profile(NamedTuple):
    """A radial kernel's logarithm, and the slope of that, as functions of u = r² / s² and of the array module."""

    log: Callable[[Array, Any], Array]
    log_slope: Callable[[Array], Array]


PROFILES = {
    "gaussian": Profile(lambda u, module: -u, lambda u: -1),
    "laplacian": Profile(lambda u, module: -module.sqrt(u), lambda u: -0.5 / u**0.5),
    "cauchy": Profile(lambda u, module: -module.log1p(u), lambda u: -1 / (1 + u)),
    "inverse_multiquadric": Profile(lambda u, module: -module.log1p(u) / 2, lambda u: -0.5 / (1 + u)),
}


def named(kernels: dict[str, Entry], kernel: str) -> Entry:
    if kernel not in kernels:
        raise ValueError(f"kernel must be one of {', '.join(kernels)}, not {kernel!r}")
    return kernels[kernel]


def squared_distances(x: Array, y: Array) -> Array:
    """The dense (M, N) matrix for points (M, D) and (N, D)."""
    if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1]:
        raise ValueError(f"x and y must have shapes (M, D) and (N, D), not {tuple(x.shape)} and {tuple(y.shape)}")
    return sum((x[:, k, None] - y[None, :, k]) ** 2 for k in range(x.shape[1]))


def log_kernel(x: Array, y: Array, s: Any, kernel: str, module: Any) -> Array:
    return named(PROFILES, kernel).log(squared_distances(x, y) / s**2, module)


def tools(module: Any, binding: Any, **members: Any) -> type:
    """KeOps's class of array functions, without the members that serve only its compiler."""
    shared = {
        **{name: getattr(module, name) for name in ("exp", "log")},
        **{name: getattr(binding, name) for name in ("Genred", "KernelSolve")},
        "swap_axes": binding.cluster.swap_axes,
        "norm": module.linalg.norm,
        "solve": module.linalg.solve,
        "arraysum": lambda x, axis=None: x.sum(axis),
        "eq": lambda x, y: x == y,
        "transpose": lambda x: x.T,
        "view": lambda x, shape: x.reshape(shape),
        "tile": lambda x, *counts: module.tile(x, counts if isinstance(counts[0], int) else counts[0]),
        "dtype": lambda x: x.dtype,
        "is_tensor": lambda x: isinstance(x, members["arraytype"]),
    }
    wrapped = {name: staticmethod(member) for name, member in {**shared, **members}.items()}
    return type(f"{module.__name__}tools", (), wrapped)
