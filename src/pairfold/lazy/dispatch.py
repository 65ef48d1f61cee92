"""The lazy meaning of the array libraries' own functions, such as np.exp(K) and torch.exp(K)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .tensor import GenericLazyTensor

# A function's name in NumPy or PyTorch, without underscores at its ends, and the method that computes it.
_METHODS = {
    **{name: name for name in ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "square", "abs", "sign", "floor")},
    **{name: name for name in ("sin", "cos", "asin", "acos", "atan", "atan2", "tanh", "erf", "sinc", "relu")},
    **{
        name: name for name in ("sigmoid", "softplus", "minimum", "maximum", "logical_and", "logical_or", "logical_not")
    },
    "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2", "absolute": "abs", "fabs": "abs",
    "expit": "sigmoid", "special_expit": "sigmoid", "special_erf": "erf", "conjugate": "conj", "conj": "conj",
    **{name: f"__{name}__" for name in ("add", "sub", "mul", "pow", "lt", "le", "gt", "ge", "eq", "ne", "neg")},
    **{name: f"__{name}__" for name in ("and", "or", "invert", "rsub", "rpow", "rmod", "matmul", "rmatmul")},
    "subtract": "__sub__", "multiply": "__mul__", "power": "__pow__", "negative": "__neg__", "positive": "__pos__",
    "div": "__truediv__", "divide": "__truediv__", "true_divide": "__truediv__", "rdiv": "__rtruediv__",
    "less": "__lt__", "less_equal": "__le__", "greater": "__gt__", "greater_equal": "__ge__",

        "equal": "__eq__",
        "not_equal": "__ne__",
        "remainder": "__mod__",
        "bitwise_and": "__and__",
        "bitwise_or": "__or__"
    ,
}


def dispatch(name: str, operands: Sequence[Any]) -> Any:
    """The result of the function `name` on operands of which one is lazy, or NotImplemented."""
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
