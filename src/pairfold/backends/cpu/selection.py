"""The K smallest terms of a row: compare whole vectors with a threshold, and insert the few that pass.

Each component of each row has a list of (key, index) entries. A key is an integer that orders like its
float, with NaN last. Short lists are sorted vectors; long ones are heaps with the worst entry on top.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ...formula.node import ON_STATE, Kind, Node, constant, placeholder
from ...plan.tiles import RegisterTile
from ...reductions.extrema import Smallest
from ...reductions.monoid import NOWHERE, Pair
from .builder import Function
from .ir import BOOL, I64, POINTER, Type, Value, select
from .lowering import Lowering
from .memory import Layout, Precision, aligned
from .states import Block, Lower, printable

_LONGEST_SORTED_VECTOR = 32
Entry = tuple[Value, Value]


def _before(a: Entry, b: Entry) -> Value:
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def live_lanes(live: Value, rows: int, lanes: int) -> Value:
    """Which lanes of `rows` vectors hold one of the first `live` rows."""
    numbers = Type("i32", lanes)
    positions = [numbers.literal(range(row * lanes, (row + 1) * lanes)) for row in range(rows)]
    return Value(live.function, numbers, positions, rows) < live.convert("i32").splat(lanes)


def set_lanes(passed: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Loops over the (row, column, lane) of a tile at which a condition holds, up to 64 lanes at a time."""
    f, lanes = passed.function, passed.type.lanes
    cells = [passed.cell(r, c) for r in range(passed.rows) for c in range(passed.columns)]
    for first in range(0, len(cells), 64 // lanes):
        pending = f.variable(0)
        for n, cell in enumerate(cells[first : first + 64 // lanes]):
            pending.set(pending.value | (cell.lane_bits() << n * lanes))
        with f.repeat(functools.partial(lambda bits: bits.value != 0, pending), pending):
            place = f.call_external("llvm.cttz.i64", I64, pending.value, f.constant(BOOL, 1)) + first * lanes
            pending.set(pending.value & (pending.value - 1))
            yield place // (passed.columns * lanes), place // lanes % passed.columns, place % lanes


class SelectionStates:
    """A state holds the thresholds as one vector for each component, then the lists by component and lane."""

    def __init__(self, smallest: Smallest, precision: Precision) -> None:
        self.width, self.count, self.precision = smallest.width, smallest.count, precision
        self.real, self.key = Type(precision.real.scalar), Type(f"i{precision.real.bits}")
        self.worst = (1 << (self.key.bits - 1)) - 1  # the key of NaN, and of a missing entry
        self.is_sorted = self.count <= _LONGEST_SORTED_VECTOR
        self.capacity = max(2, 1 << (self.count - 1).bit_length()) if self.is_sorted else self.count
        self.vector = precision.lanes * self.real.itemsize
        self.list_size = self.capacity * (8 + self.key.itemsize)
        self.lists = aligned(self.width * self.vector)
        self.size = aligned(self.lists + self.width * precision.lanes * self.list_size)
        self.layout = Layout(precision, [placeholder(("threshold",), self.width, Kind.FLOAT, ON_STATE)])
        self.layout.size = self.size
        outputs = [placeholder((kind,), self.width * self.count, kind) for kind in (Kind.FLOAT, Kind.INT)]
        self.results = Layout(precision, outputs)

    def _call(self, body: Callable[[Function], None], *arguments: Value | int) -> None:
        """Call a routine that takes a pointer, an integer and an entry, printing it on first use."""
        assert isinstance(arguments[0], Value)
        caller = arguments[0].function
        if body.__name__ not in caller.module.functions:
            body(caller.module.function(body.__name__, [POINTER, I64, self.key, I64]))
        caller.run(caller.module.functions[body.__name__], *arguments)

    def _flip_negative(self, bits: Value) -> Value:
        return bits ^ ((bits >> (self.key.bits - 1)) & self.worst)

    def _to_key(self, value: Value) -> Value:
        bits = (value + 0.0).bitcast(self.key.scalar)  # adding 0.0 makes the two zeros tie
        return select(value != value, self.worst, self._flip_negative(bits))

    def _to_value(self, key: Value) -> Value:
        return self._flip_negative(key).bitcast(self.real.scalar)

    def _list(self, state: Value, slot: Value) -> Value:
        """`slot` is component × lanes + lane."""
        return state + self.lists + slot * self.list_size

    def _addresses(self, entries: Value, rank: Value | int) -> Entry:
        return entries + self.capacity * 8 + rank * self.key.itemsize, entries + rank * 8

    def _read(self, entries: Value, rank: Value | int, lanes: int = 0) -> Entry:
        key, index = self._addresses(entries, rank)
        return key.load(Type(self.key.scalar, lanes)), index.load(Type("i64", lanes))

    def _write(self, entries: Value, rank: Value | int, entry: Entry) -> None:
        for address, value in zip(self._addresses(entries, rank), entry):
            address.store(value)

    def _sift(self, f: Function) -> None:
        """Replace the top of a heap of `size` entries."""
        entries, size, key, index = f.arguments
        hole, sinking = f.variable(0), f.variable(f.constant(BOOL, 1))
        with f.repeat(lambda: sinking.value & (hole.value * 2 + 1 < size), hole, sinking):
            left = hole.value * 2 + 1
            right = select(left + 1 < size, left + 1, left)
            child = left + _before(self._read(entries, left), self._read(entries, right)).convert("i64")
            entry = self._read(entries, child)
            self._write(entries, hole.value, entry)
            sinking.set(_before((key, index), entry))
            hole.set(select(sinking.value, child, hole.value))
        self._write(entries, hole.value, (key, index))

    def _insert(self, f: Function) -> None:
        state, slot, key, index = f.arguments
        entries = self._list(state, slot)
        if self.is_sorted:
            n = self.capacity
            old, new = self._read(entries, 0, n), (key.splat(n), index.splat(n))
            shifted = tuple(a.shuffle([n, *range(n - 1)], b) for a, b in zip(old, new))
            moves, follows = _before(new, old), _before(new, (shifted[0], shifted[1]))
            keys, indices = (select(follows, s, select(moves, b, a)) for a, b, s in zip(old, new, shifted))
            self._write(entries, 0, (keys, indices))
            threshold = keys.lane(self.count - 1)
        else:
            with f.when(_before((key, index), self._read(entries, 0))):
                self._call(self._sift, entries, self.count, key, index)
            threshold = self._read(entries, 0)[0]
        (state + slot * self.real.itemsize).store(self._to_value(threshold))

    @contextmanager
    def _slots(self, live: Value) -> Iterator[tuple[Value, Value, Value]]:
        f = live.function
        with f.loop(0, self.width) as component, f.loop(0, live) as lane:
            yield component * self.precision.lanes + lane, component, lane

    def start(self, lower: Lower, state: Value, live: Value) -> None:
        f = state.function
        with self._slots(live) as (slot, _, _):
            # Nothing is above NaN, so every term is offered until the list is full.
            (state + slot * self.real.itemsize).store(f.constant(self.real, math.nan))
            with f.loop(0, self.capacity) as rank:
                self._write(self._list(state, slot), rank, (f.constant(self.key, self.worst), f.integer(NOWHERE)))

    def merge(self, lower: Lower, state: Value, other: Value, shift: Value, live: Value) -> None:
        f = state.function
        with self._slots(live) as (slot, _, _), f.loop(0, self.count) as rank:
            self._call(self._insert, state, slot, *self._read(self._list(other, slot + shift), rank))

    def finish(self, lower: Lower, state: Value, results: Value, live: Value) -> None:
        f = state.function
        values, indices = (results + offset for offset in self.results.offsets.values())
        with self._slots(live) as (slot, component, lane), f.loop(0, self.count) as done:
            entries, rank = self._list(state, slot), self.count - 1 - done
            key, index = self._read(entries, rank if self.is_sorted else 0)
            if not self.is_sorted:
                self._call(self._sift, entries, rank, *self._read(entries, rank))
            place = (rank * self.width + component) * self.precision.lanes + lane
            (values + place * self.real.itemsize).store(select(index == NOWHERE, math.inf, self._to_value(key)))
            (indices + place * 8).store(index)

    def step(self, pair: Pair, present: Node | None, tile: RegisterTile) -> list[Node]:
        return printable([pair.terms[0], pair.position, constant(1, Kind.BOOL) if present is None else present])

    def spare_size(self, tile: RegisterTile) -> int:
        return tile.rows * tile.columns * self.precision.lanes * (8 + self.real.itemsize)

    @contextmanager
    def block(
        self, lower: Lower, state: Value, rows: int, spare: Value, live: Value, merge: Callable[[Value, Value], None]
    ) -> Iterator[Block]:
        f, lanes = state.function, self.precision.lanes
        states = state + Value(f, I64, [str(row * self.size) for row in range(rows)], rows)
        alive = live_lanes(live, rows, lanes)

        def take(lowering: Lowering, roots: Sequence[Node]) -> None:
            lowering.prepare(roots)
            with lowering.components(self.width, roots) as component:
                terms, indices, present = map(lowering.current, roots)
                thresholds = (states + component * self.vector).load(self.precision.real)
                passed = (~(terms > thresholds) & (alive & present)).spread(rows, lowering.tile.columns)
                with f.when(passed.any(), rarely=True):
                    self._offer(state, component, terms, indices, passed, spare)

        yield Block({}, [], take)

    def _offer(self, state: Value, component: Value, terms: Value, indices: Value, passed: Value, spare: Value) -> None:
        lanes = self.precision.lanes
        cells = [(r, c) for r in range(passed.rows) for c in range(passed.columns)]
        keys_at, keys = spare + len(cells) * lanes * 8, self._to_key(terms)
        for n, cell in enumerate(cells):
            (keys_at + n * self.vector).store(keys.cell(*cell))
        for column in range(passed.columns):
            (spare + column * lanes * 8).store(indices.cell(0, column))
        for row, column, lane in set_lanes(passed):
            key = (keys_at + ((row * passed.columns + column) * lanes + lane) * self.key.itemsize).load(self.key)
            index = (spare + (column * lanes + lane) * 8).load()
            self._call(self._insert, state + row * self.size, component * lanes + lane, key, index)
