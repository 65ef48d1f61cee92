"""The two tables from which everything about an operation follows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from .node import Node


class ShapeError(ValueError):
    """Operands whose sizes, batch shapes or widths do not fit together."""


@dataclass(frozen=True)
class Operation:
    """A name that a spec may use. `build` takes `arity` formulas (any number if None), then literal attributes."""

    name: str
    build: Callable[..., Node]
    arity: int | None


@dataclass(frozen=True)
class Rules:
    """The meaning of an operation that stays in the graph as a node. Plain sugar has none."""

    # (array namespace, node, *argument arrays) -> array, with components along the last axis
    evaluate: Callable[..., Any] | None = None
    # An element-wise operation's derivative in each argument, as a linear map (d, out, *args, *attrs) -> Node.
    # None stands for zero. Reverse mode transposes these maps, so there is no second table.
    partials: Sequence[Callable[..., Node] | None] | None = None
    # Any other operation's derivative: (node, the arguments' tangents or None) -> Node
    tangent: Callable[[Node, list[Node | None]], Node] | None = None
    # For an operation that is linear in argument k: (node, cotangent, k) -> that argument's cotangent
    transpose: Callable[[Node, Node, int], Node] | None = None
    # A composite's definition, used only after differentiation: (*args, *attrs) -> Node
    body: Callable[..., Node] | None = None


OPERATIONS: dict[str, Operation] = {}
RULES: dict[str, Rules] = {}

Builder = TypeVar("Builder", bound=Callable[..., "Node"])


def operation(arity: int | None, rules: Rules | None = None) -> Callable[[Builder], Builder]:
    """Register a function on nodes under its own name, less any trailing underscore."""

    def register(build: Builder) -> Builder:
        name = build.__name__.rstrip("_")
        assert name not in OPERATIONS, f"{name} is defined twice"
        OPERATIONS[name] = Operation(name, build, arity)
        if rules is not None:
            RULES[name] = rules
        return build

    return register
