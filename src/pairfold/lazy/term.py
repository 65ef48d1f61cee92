"""What a lazy tensor records, and how that becomes the lines of a spec.

Terms are plain records that are never interned, so that PyTorch's compiler can trace the code that makes them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..formula.limits import Budget, require_nodes, require_width
from ..formula.node import variable

# Heads that are not operations.
ARRAY, SYMBOL, FLOAT, INTEGER, TRANSPOSE = "array", "symbol", "float", "integer", "transpose"
_UNUSED_LINE = "constant;(0,);"


class Term:
    """`head` is `operation;attributes;` or one of the names above.

    The data of an array is (the array, category, width, kind), that of a symbol (its position, category, width,
    kind), and that of a number is the number.
    """

    __slots__ = ("args", "data", "head")

    def __init__(self, head: str, args: tuple[Term, ...] = (), data: Any = None) -> None:
        self.head, self.args, self.data = head, args, data


class Leaf(NamedTuple):
    term: Term
    category: int  # after any transposes
    flipped: bool


class Flat(NamedTuple):
    """The node lines of a spec. Its variables are the leaves, then the floats and the integers if there are any."""

    lines: list[str]
    roots: list[int]
    leaves: list[Leaf]
    floats: list[float]
    integers: list[int]
    is_masked: bool  # whether the last root is the condition for a pair to be present


def swapped(category: int) -> int:
    """A variable's category in the transposed formula."""
    return 1 - category if category < 2 else category


def flatten(roots: Sequence[Term], unused: Sequence[Term] = (), mask: Term | None = None) -> Flat:
    roots = roots if mask is None else [*roots, mask]
    lines = [_UNUSED_LINE, _UNUSED_LINE]  # the vectors of floats and of integers, whose lengths come last
    leaves: list[Leaf] = []
    floats: list[float] = []
    integers: list[int] = []
    numbered: tuple[dict[Term, int], dict[Term, int]] = ({}, {})  # upright, and transposed
    symbols: dict[tuple[int, int, int], int] = {}
    stack = [(root, 0) for root in [*roots, *unused][::-1]]
    while stack:
        term, flipped = stack[-1]
        done, head = numbered[flipped], term.head
        if term not in done:
            inner = 1 - flipped if head == TRANSPOSE else flipped
            known = numbered[inner]
            waiting = [(arg, inner) for arg in term.args[::-1] if arg not in known]
            if waiting:
                stack.extend(waiting)
                continue
            done[term] = len(lines)
            if head == TRANSPOSE:
                done[term] = known[term.args[0]]
            elif head in (FLOAT, INTEGER):
                numbers: list[Any] = floats if head == FLOAT else integers
                lines.append(f"element;({len(numbers)},);{0 if head == FLOAT else 1}")
                numbers.append(term.data)
            elif head in (ARRAY, SYMBOL):
                source, category, width, kind = term.data
                category = swapped(category) if flipped else category
                if head == SYMBOL:
                    done[term] = symbols.setdefault((source, category, width), len(lines))
                if done[term] == len(lines):
                    lines.append(f"variable;({len(leaves)}, {category}, {width}, '{kind}');")
                    leaves.append(Leaf(term, category, flipped == 1))
            else:
                lines.append(head + " ".join([str(known[arg]) for arg in term.args]))
        stack.pop()
    require_nodes(len(lines))
    if floats:
        lines[0] = f"variable;({len(leaves)}, 2, {len(floats)}, 'float');"
    if integers:
        lines[1] = f"variable;({len(leaves) + (1 if floats else 0)}, 2, {len(integers)}, 'int');"
    return Flat(lines, [numbered[0][root] for root in roots], leaves, floats, integers, mask is not None)


@functools.lru_cache(maxsize=4096)
def _signature(name: str, types: tuple[tuple[int, str], ...], attributes: tuple[Any, ...]) -> tuple[str, int, str]:
    require_nodes(len(types))
    stand_ins = [variable(k, 2, width, kind) for k, (width, kind) in enumerate(types)]
    result = Budget().build(name, stand_ins, attributes)
    require_width(result.width)
    return f"{name};{attributes or ''};", result.width, str(result.kind)


def signature(name: str, types: tuple[tuple[int, str], ...], attributes: tuple[Any, ...]) -> tuple[str, int, str]:
    """An operation's head, width and kind for operands of these widths and kinds. It raises if they do not fit."""
    return _signature(name, types, attributes)
