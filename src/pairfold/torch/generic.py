"""Reductions written as strings, over PyTorch tensors."""

from ..lazy.genred import GenericGenred, shorthand
from .tensor import LazyTensor

__all__ = ["Genred", "generic_argkmin", "generic_argmin", "generic_logsumexp", "generic_sum"]


class Genred(GenericGenred):
    """A reduction of a formula string, to be called on PyTorch tensors."""

    _library = LazyTensor._library


generic_sum, generic_logsumexp = shorthand(Genred, "Sum"), shorthand(Genred, "LogSumExp")
generic_argmin, generic_argkmin = shorthand(Genred, "ArgMin"), shorthand(Genred, "ArgKMin")
