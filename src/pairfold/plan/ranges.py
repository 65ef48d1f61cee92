"""Block-sparse masks: checking them, turning them round, and putting them in a normal form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]

_NAMES = (("ranges_j", "slices_j", "redranges_i"), ("ranges_i", "slices_i", "redranges_j"))
# A half that the user left out is passed as three empty arrays of this shape.
ABSENT_SHAPE = (0, 0, 0)


class BlockMask(NamedTuple):
    """Row block p is rows[p] and visits the column intervals columns[owned[p, 0] : owned[p, 1]].

    The blocks cover every row once. Each block's intervals are not empty, and ascend by their start.
    """

    rows: Integers
    owned: Integers
    columns: Integers

    def widths(self) -> Integers:
        """How many columns each block visits."""
        before = np.concatenate([[0], np.cumsum(self.columns[:, 1] - self.columns[:, 0])])
        return np.asarray(before[self.owned[:, 1]] - before[self.owned[:, 0]])

    def owners(self) -> tuple[Integers, Integers]:
        """For each visit of an interval by a block: the block, and the interval."""
        block, place = runs(self.owned[:, 1] - self.owned[:, 0])
        return block, self.columns[self.owned[block, 0] + place]

    def require_distinct_pairs(self) -> None:
        block, intervals = self.owners()
        for k in np.flatnonzero((block[1:] == block[:-1]) & (intervals[1:, 0] < intervals[:-1, 1]))[:1]:
            raise ValueError(
                f"ranges: the intervals {intervals[k].tolist()} and {intervals[k + 1].tolist()} of one block overlap. "
                "Sums count such pairs twice, but they cannot be read out one by one; merge the intervals"
            )

    def window(self, start: int, stop: int) -> BlockMask:
        """The mask of rows start to stop, numbered from 0."""
        rows = np.clip(self.rows, start, stop) - start
        kept = rows[:, 0] < rows[:, 1]
        return BlockMask(rows[kept], self.owned[kept], self.columns)


def full_mask(rows: int, columns: int) -> BlockMask:
    return BlockMask(*[np.array([[0, stop]], np.int64) for stop in (rows, min(columns, 1), columns)])


def runs(lengths: Integers) -> tuple[Integers, Integers]:
    """For runs of these lengths laid end to end: the run that each item is in, and its place there."""
    owner = np.repeat(np.arange(len(lengths)), lengths)
    return owner, np.arange(len(owner)) - (np.cumsum(lengths) - lengths)[owner]


def _intervals(name: str, array: Any, size: int) -> Integers:
    if array.size and (array.ndim != 2 or array.shape[1] != 2):
        raise ValueError(f"ranges: {name} must have shape (n, 2), one [start, end) in each row, not {array.shape}")
    intervals: Integers = array.reshape(-1, 2).astype(np.int64, copy=False)
    starts, stops = intervals.T
    if len(intervals) and (starts.min() < 0 or stops.max() > size or (starts > stops).any()):
        k = int(np.argmax((starts < 0) | (stops > size) | (starts > stops)))
        raise ValueError(
            f"ranges: {name}[{k}] is the interval [{starts[k]}, {stops[k]}), but the axis has {size} points; "
            f"every interval needs 0 <= start <= end <= {size}"
        )
    return intervals


def _checked(half: Sequence[Any], axis: int, rows: int, columns: int) -> tuple[Integers, Integers, Integers]:
    """The row blocks, the column intervals, and the block that each interval belongs to."""
    names = _NAMES[axis]
    blocks, intervals = _intervals(names[0], half[0], rows), _intervals(names[2], half[2], columns)
    counts = np.diff(half[1].astype(np.int64).ravel(), prepend=0)
    if len(counts) != len(blocks) or (counts < 0).any() or counts.sum() > len(intervals):
        raise ValueError(
            f"ranges: {names[1]} must hold {len(blocks)} ascending end offsets into the {len(intervals)} rows of "
            f"{names[2]}, with no leading zero, but it is {np.array2string(half[1], threshold=8)}"
        )
    order = np.flatnonzero(blocks[:, 0] < blocks[:, 1])
    order = order[np.argsort(blocks[order, 0], kind="stable")]
    for k in np.flatnonzero(blocks[order[:-1], 1] > blocks[order[1:], 0])[:1]:
        a, b = (f"{names[0]}[{n}] = [{blocks[n, 0]}, {blocks[n, 1]})" for n in order[k : k + 2])
        raise ValueError(f"ranges: the intervals {a} and {b} overlap; each point may be in one block only")
    return blocks, intervals[: counts.sum()], np.repeat(np.arange(len(blocks)), counts)


def _transposed(blocks: Integers, intervals: Integers, owner: Integers) -> tuple[Integers, Integers, Integers]:
    cuts = np.unique(intervals)
    first, last = np.searchsorted(cuts, intervals).T
    source, place = runs(last - first)
    return np.stack([cuts[:-1], cuts[1:]], 1), blocks[owner[source]], first[source] + place


def _normalised(blocks: Integers, intervals: Integers, owner: Integers, rows: int) -> BlockMask:
    starts, stops = intervals.T
    if (empty := starts == stops).any():
        starts, stops, owner = starts[~empty], stops[~empty], owner[~empty]
    same_block = owner[1:] == owner[:-1]
    if (owner[1:] < owner[:-1]).any() or (same_block & (starts[1:] < starts[:-1])).any():
        order = np.lexsort((starts, owner))
        starts, stops, owner = starts[order], stops[order], owner[order]
        same_block = owner[1:] == owner[:-1]
    apart = np.flatnonzero(~same_block | (starts[1:] != stops[:-1]))
    if len(starts):
        opening, closing = np.append(0, apart + 1), np.append(apart, len(starts) - 1)
        starts, stops, owner = starts[opening], stops[closing], owner[opening]
    owned = np.searchsorted(owner, np.arange(len(blocks))[:, None] + [0, 1])

    filled = blocks[:, 0] < blocks[:, 1]
    blocks, owned = blocks[filled], owned[filled]
    gaps = np.concatenate([[0], np.sort(blocks.ravel()), [rows]]).reshape(-1, 2)
    gaps = gaps[gaps[:, 0] < gaps[:, 1]]
    return BlockMask(
        np.concatenate([blocks, gaps]), np.concatenate([owned, np.zeros_like(gaps)]), np.stack([starts, stops], 1)
    )


def read_mask(arrays: Sequence[Any], axis: int, rows: int, columns: int) -> BlockMask:
    """The mask for a reduction over `axis`, from the six NumPy arrays of `ranges`. Only one half is read."""
    half, other = (arrays[:3], arrays[3:]) if axis else (arrays[3:], arrays[:3])
    if half[0].shape == ABSENT_SHAPE:
        return _normalised(*_transposed(*_checked(other, 1 - axis, columns, rows)), rows)
    return _normalised(*_checked(half, axis, rows, columns), rows)


def as_ranges(mask: BlockMask) -> list[Integers]:
    """One half of `ranges`."""
    return [mask.rows, np.cumsum(mask.owned[:, 1] - mask.owned[:, 0]), mask.owners()[1]]


def selected(mask: BlockMask, rows: Integers, columns: Integers) -> BlockMask:
    """The mask of the matrix made of these rows and columns, in this order."""
    by_start = np.argsort(mask.rows[:, 0])
    block_of_row = by_start[np.searchsorted(mask.rows[by_start, 0], rows, "right") - 1]
    cuts = np.flatnonzero(np.diff(block_of_row, prepend=-1, append=-1))
    blocks = np.stack([cuts[:-1], cuts[1:]], 1)
    owner, intervals = BlockMask(blocks, mask.owned[block_of_row[cuts[:-1]]], mask.columns).owners()
    order = np.argsort(columns, kind="stable")
    places = np.searchsorted(columns[order], intervals)
    if (np.diff(columns) < 0).any():  # an interval's columns are no longer neighbours
        source, place = runs(places[:, 1] - places[:, 0])
        owner, places = owner[source], order[places[source, 0] + place][:, None] + [0, 1]
    return _normalised(blocks, places, owner, len(rows))


def on_diagonal(mask: BlockMask, size: int, offset: int) -> Integers:
    """How often the mask visits (r, r + offset), for each of its `size` rows."""
    block, intervals = mask.owners()
    starts, stops = np.clip(intervals - offset, mask.rows[block, :1], mask.rows[block, 1:]).T
    return np.cumsum(np.bincount(starts, minlength=size + 1) - np.bincount(stops, minlength=size + 1))[:size]
