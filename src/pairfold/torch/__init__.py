"""Lazy tensors over PyTorch tensors, differentiable to any order."""

from .tensor import ComplexLazyTensor, LazyTensor, Pm, Vi, Vj

__all__ = ["ComplexLazyTensor", "LazyTensor", "Pm", "Vi", "Vj"]
