"""Lazy tensors over NumPy arrays."""

from .tensor import ComplexLazyTensor, LazyTensor, Pm, Vi, Vj

__all__ = ["ComplexLazyTensor", "LazyTensor", "Pm", "Vi", "Vj"]
