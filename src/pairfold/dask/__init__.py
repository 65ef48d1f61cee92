"""Lazy tensors over Dask arrays, for point sets that do not fit in memory."""

from .tensor import ComplexLazyTensor, LazyTensor, Pm, Vi, Vj

__all__ = ["ComplexLazyTensor", "LazyTensor", "Pm", "Vi", "Vj"]
