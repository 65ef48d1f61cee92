"""Running a spec on any back end: reading its block mask, and summing gradients to the shapes of their arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..plan.ranges import BlockMask, read_mask
from ..reductions.reduction import Reduction, pair_shape, parse
from . import reference
from .cpu import launch

# (spec, variables, mask) -> outputs with one row for each row of each batch entry
Backend: TypeAlias = Callable[[str, Sequence[Any], "BlockMask | None"], list[Any]]

# Numbers that a back end may return at once, before they are summed over rows and batch entries.
_UNSUMMED_NUMBERS = 1 << 21


def numpy_reference(spec: str, inputs: Sequence[Any], mask: BlockMask | None) -> list[Any]:
    reduction = parse(spec)
    return reference.run(reduction, inputs, mask, reference.NumPyNamespace(reduction.precision))


cpu: Backend = launch.run


def _windows(sizes: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `limit` entries that tile an array of these sizes."""
    whole = next(axis for axis in range(len(sizes) + 1) if math.prod(sizes[axis:]) <= limit)
    if whole == 0:
        yield (slice(None),) * len(sizes)
        return
    step = limit // math.prod(sizes[whole:])
    for outer in np.ndindex(*sizes[: whole - 1]):
        for start in range(0, sizes[whole - 1], step):
            yield *[slice(k, k + 1) for k in outer], slice(start, start + step), *[slice(None)] * (len(sizes) - whole)


def _within(x: Any, window: tuple[slice, ...]) -> Any:
    return x[tuple([slice(None) if size == 1 else part for size, part in zip(x.shape, window[-(x.ndim - 1) :])])]


def _summed_to(x: Any, shape: Sequence[int]) -> Any:
    """Adds halves, so that the rounding error grows with the logarithm of the count."""
    target = (1,) * (x.ndim - len(shape)) + tuple(shape)
    for axis in range(x.ndim):
        while x.shape[axis] != target[axis]:
            half, before = x.shape[axis] // 2, (slice(None),) * axis
            if half < 8:
                x = x.sum(axis)[(*before, None)]
            else:
                x[(*before, slice(half))] += x[(*before, slice(-half, None))]
                x = x[(*before, slice(-half))]
    return x.reshape(shape)


def _run_summed(
    spec: str,
    reduction: Reduction,
    inputs: Sequence[Any],
    mask: BlockMask | None,
    backend: Backend,
    zeros: Callable[[Sequence[int]], Any],
) -> list[Any]:
    shapes = [tuple(inputs[index].shape) for index in reduction.like]
    sizes = pair_shape([x.shape for x in inputs])
    row_axis = -2 if reduction.axis else -1
    sizes[-1 if reduction.axis else -2] = 1
    widths = sum(shape[-1] for shape in shapes)
    if math.prod(sizes) * widths <= max(_UNSUMMED_NUMBERS, 2 * sum(map(math.prod, shapes))):
        return [_summed_to(x, shape) for x, shape in zip(backend(spec, inputs, mask), shapes)]
    totals = [zeros(shape) for shape in shapes]
    lost = [zeros(shape) for shape in shapes]
    for window in _windows(sizes, max(_UNSUMMED_NUMBERS // widths, 64)):
        part_mask = mask and mask.window(*window[row_axis].indices(sizes[row_axis])[:2])
        for total, error, part in zip(totals, lost, backend(spec, [_within(x, window) for x in inputs], part_mask)):
            total, error = _within(total, window), _within(error, window)
            part = _summed_to(part, total.shape)
            with np.errstate(invalid="ignore"):
                rounded = total + part
                rest = part - (rounded - total)
                rest[rest - rest != 0] = 0  # beside an infinite total
            error += rest
            total[...] = rounded
    return [total + error for total, error in zip(totals, lost)]


def run(
    spec: str,
    arrays: Sequence[Any],
    backend: Backend = cpu,
    zeros: Callable[..., Any] = np.zeros,
) -> list[Any]:
    """The outputs of a reduction. Its variables are arrays of the back end's library; its ranges are NumPy's."""
    reduction = parse(spec)
    inputs, mask = arrays[: len(reduction.inputs)], None
    if reduction.ranged:
        sizes = pair_shape([x.shape for x in inputs])[-2:]
        mask = read_mask(arrays[len(inputs) :], reduction.axis, *(sizes if reduction.axis else sizes[::-1]))
    if not reduction.like:
        return backend(spec, inputs, mask)
    return _run_summed(spec, reduction, inputs, mask, backend, functools.partial(zeros, dtype=reduction.precision))
