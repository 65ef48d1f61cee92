"""`pykeops.numpy.utils`: dense references."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import numpy as binding
from ..lazy.library import Array
from .dense import PROFILES, log_kernel, named, squared_distances, tools
from .health import gpu_names

__all__ = [
    "WarmUpGpu",
    "chain_rules",
    "differences",
    "grad_np_kernel",
    "log_np_kernel",
    "log_sum_exp",
    "np_kernel",
    "np_kernel_sphere",
    "numpytools",
    "squared_distances",
]


def differences(x: Array, y: Array) -> Array:
    """x_i − y_j, with shape (D, M, N)."""
    return np.moveaxis(x[:, None] - y, -1, 0)


def log_np_kernel(x: Array, y: Array, s: Any, kernel: str) -> Array:
    """The logarithm of `np_kernel`."""
    return log_kernel(x, y, s, kernel, np)


def np_kernel(x: Array, y: Array, s: Any, kernel: str) -> Array:
    """The dense matrix of a "gaussian", "laplacian", "cauchy" or "inverse_multiquadric" kernel of scale `s`."""
    return np.exp(log_np_kernel(x, y, s, kernel))


def grad_np_kernel(x: Array, y: Array, s: Any, kernel: str) -> Array:
    """The derivative of `np_kernel` in the squared distance."""
    profile, u = named(PROFILES, kernel), squared_distances(x, y) / s**2
    return np.exp(profile.log(u, np)) * profile.log_slope(u) / s**2


def np_kernel_sphere(nalpha: Array, nbeta: Array, s: Any, kernel: str) -> Array:
    """The dense matrix of a kernel between unit vectors."""
    of_cosine = {
        "linear": lambda c: c,
        "binet": np.square,
        "gaussian_oriented": lambda c: np.exp(2 * (c - 1) / s**2),
        "gaussian_unoriented": lambda c: np.exp(2 * (c**2 - 1) / s**2),
    }
    function: Any = named(of_cosine, kernel)
    return function(np.inner(nalpha, nbeta))


def chain_rules(q: Array, ax: Array, by: Array, Aa: Array, p: Array) -> Array:
    """The gradient of Σ q·(K p) in the points `ax`, where `Aa` is K's derivative in the squared distance to `by`."""
    return 2 * np.einsum("dij,ij->id", differences(ax, by), Aa * np.inner(q, p))


def log_sum_exp(mat: Array, axis: int = 0) -> Array:
    """log Σ exp(mat) along an axis, without overflow."""
    return np.logaddexp.reduce(mat, axis)


def WarmUpGpu() -> None:
    """Run a small reduction on the GPU, if there is one, so that later timings leave out its start."""
    if gpu_names():
        points = np.zeros((2, 1), np.float32)
        (binding.Vi(points) * binding.Vj(points)).sum(1, backend="GPU")


numpytools = tools(
    np,
    binding,
    arraytype=np.ndarray,
    copy=np.copy,
    contiguous=np.ascontiguousarray,
    size=np.size,
    numpy=np.asarray,
    permute=lambda x, *axes: x.transpose(*axes),
    long=lambda x: x.astype(np.int64),
    device=lambda x: "cpu",
    array=lambda x, dtype, device=None: np.array(x, dtype),
    zeros=lambda shape, dtype, device=None: np.zeros(shape, dtype),
    eye=lambda n, dtype, device=None: np.eye(n, dtype=dtype),
)
