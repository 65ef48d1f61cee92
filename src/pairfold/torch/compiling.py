"""The entry point under torch.compile. It is imported only there, since registering it loads Dynamo."""

from __future__ import annotations

import operator

import torch
from torch._dynamo.variables import builtin

from .autograd import Reduce
from .library import LIBRARY

# Dynamo turns `K @ tensor` into a reflected method of the tensor, but its table of those lacks matmul.
for _operator in (operator.matmul, operator.imatmul):
    builtin.BUILTIN_TO_TENSOR_RFN_MAP[_operator] = torch.Tensor.__rmatmul__
LIBRARY.compiler_is_prepared = True


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def traced_reduce(spec: str, backend: str, device_id: int, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Dynamo leaves this call whole; the tracers after it see the Function, and in it the operator."""
    return Reduce.apply(spec, backend, device_id, *arrays)  # type: ignore[no-any-return,no-untyped-call]
