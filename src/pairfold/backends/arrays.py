"""The few things that the engine does itself with a back end's arrays, which are NumPy's or PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..plan.ranges import BlockMask

# (spec, variables, mask) -> outputs, with one row for each row of each batch entry
Run: TypeAlias = Callable[[str, Sequence[Any], "BlockMask | None"], list[Any]]


class Backend(NamedTuple):
    run: Run
    zeros: Callable[..., Any]  # (shape, dtype=name)

    def upload(self, x: NDArray[Any]) -> Any:
        model = self.zeros((), dtype=x.dtype.name)
        return x if isinstance(model, np.ndarray) else model.new_tensor(x)


def on_host(x: Any) -> NDArray[Any]:
    """A NumPy array that can be computed with. NumPy holds bfloat16 as two-byte voids."""
    if not isinstance(x, np.ndarray):
        x = (x.float() if x.is_floating_point() and x.itemsize == 2 else x).numpy(force=True)
    return (x.view(np.uint16).astype(np.uint32) << 16).view(np.float32) if x.dtype.kind == "V" else x  # type: ignore[no-any-return]


def add_at(table: Any, places: Any, values: Any) -> None:
    """table[places] += values for flat arrays, counting repeated places."""
    if not isinstance(table, np.ndarray):
        table.index_add_(0, places, values.to(table.dtype))
    elif len(table) <= len(places):
        table += np.bincount(places, values, len(table))
    else:
        np.add.at(table, places, values)
