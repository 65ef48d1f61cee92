"""Where a reduction of arrays in host memory runs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from . import engine


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def run_on_host_arrays(spec: str, arrays: Sequence[Any], backend: str, device_id: int) -> list[Any]:
    if backend.startswith("GPU"):
        warn_once("a GPU backend was requested, but no GPU is available: pairfold computes on the CPU")
    return engine.run(spec, arrays, engine.numpy_reference if backend == "reference" else engine.cpu)
