"""The lazy meaning of the array libraries' own functions, such as np.exp(K) and torch.exp(K)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .matrix import where
from .tensor import GenericLazyTensor

_SAME_NAME = (
    "exp expm1 log log1p sqrt rsqrt square abs sign floor sin cos asin acos atan atan2 tanh erf sinc relu sigmoid "
    "softplus minimum maximum clamp logical_and logical_or logical_not conj"
)
_OPERATORS = "add sub mul pow lt le gt ge eq ne neg and or invert floordiv rsub rpow rmod rfloordiv matmul rmatmul"
_OTHER_NAMES = (
    "arcsin:asin arccos:acos arctan:atan arctan2:atan2 absolute:abs fabs:abs clip:clamp conjugate:conj "
    "expit:sigmoid special_expit:sigmoid special_erf:erf subtract:__sub__ multiply:__mul__ power:__pow__ "
    "negative:__neg__ positive:__pos__ div:__truediv__ divide:__truediv__ true_divide:__truediv__ rdiv:__rtruediv__ "
    "floor_divide:__floordiv__ remainder:__mod__ less:__lt__ less_equal:__le__ greater:__gt__ greater_equal:__ge__ "
    "equal:__eq__ not_equal:__ne__ bitwise_and:__and__ bitwise_or:__or__"
)
# A function's name in NumPy or PyTorch, without double underscores, and the method that computes it.
_METHODS = {
    **{name: name for name in _SAME_NAME.split()},
    **{name: f"__{name}__" for name in _OPERATORS.split()},
    **dict(pair.split(":") for pair in _OTHER_NAMES.split()),
}


def dispatch(name: str, operands: Sequence[Any]) -> Any:
    """The result of the function `name` on operands of which one is lazy, or NotImplemented."""
    if name == "where" and len(operands) == 3:
        return where(*operands)
    method = _METHODS.get(name[2:-2] if name.startswith("__") else name)
    lazies = [x for x in operands if isinstance(x, GenericLazyTensor)]
    if method is None or not lazies or not hasattr(lazies[0], method):
        return NotImplemented
    first, *rest = operands
    if method in ("__matmul__", "__rmatmul__") and first is not lazies[0]:
        return lazies[0].__rmatmul__(first) if method == "__matmul__" else lazies[0].__matmul__(first)
    if first is not lazies[0]:
        if method == "__rpow__":
            return lazies[0] ** first
        first = lazies[0]._operand(first, lazies[0]._kind == "int")
    return getattr(first, method)(*rest)
