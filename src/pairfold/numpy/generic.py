"""Reductions written as strings, over NumPy arrays."""

from ..lazy.genred import GenericGenred, shorthand
from .tensor import LazyTensor

__all__ = ["Genred", "generic_argkmin", "generic_argmin", "generic_logsumexp", "generic_sum"]


class Genred(GenericGenred):
    """A reduction of a formula string, to be called on NumPy arrays."""

    _library = LazyTensor._library


generic_sum, generic_logsumexp = shorthand(Genred, "Sum"), shorthand(Genred, "LogSumExp")
generic_argmin, generic_argkmin = shorthand(Genred, "ArgMin"), shorthand(Genred, "ArgKMin")
