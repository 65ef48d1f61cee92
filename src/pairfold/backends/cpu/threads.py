"""The worker threads, and how many of them to use."""

from __future__ import annotations

import concurrent.futures
import operator
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_SECONDS = 0.05
_MOST_THREADS = 1024
_chosen: int | None = None
# Set by a caller that is itself one of many workers, such as a Dask task.
thread_override: ContextVar[int | None] = ContextVar("pairfold_threads", default=None)
_pool: concurrent.futures.ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = concurrent.futures.ThreadPoolExecutor(_MOST_THREADS, "pairfold")  # it starts threads on demand


_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


def set_num_threads(count: int | None) -> None:
    """Use `count` threads for reductions on the CPU, or the default again if it is None."""
    global _chosen
    if count is not None and not 1 <= operator.index(count) <= _MOST_THREADS:
        raise ValueError(f"count must be between 1 and {_MOST_THREADS}, or None for the default, not {count}")
    _chosen = None if count is None else operator.index(count)


def get_num_threads() -> int:
    """The count given to `set_num_threads`; by default the CPUs this process may use, at most OMP_NUM_THREADS."""
    if (count := thread_override.get() or _chosen) is not None:
        return count
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpus, int(limit)) if limit.isdecimal() and int(limit) else cpus


def share(work: Callable[[], None], threads: int, cancel: Callable[[], None], watch: Callable[[], None] | None) -> None:
    """Run `work` on several threads; a call returns when no items are left to claim.

    With `watch`, this thread only waits and calls it now and then, so it also answers Ctrl-C.
    """
    futures = []
    try:
        try:
            for _ in range(threads - (watch is None)):
                futures.append(_pool.submit(work))
        except RuntimeError:  # the interpreter is shutting down, or is out of threads
            watch = None
        if watch is None:
            work()
            futures = [future for future in futures if not future.cancel()]
        while watch is not None and concurrent.futures.wait(futures, _POLL_SECONDS).not_done:
            watch()
        for future in futures:
            future.result()
    except BaseException:
        cancel()
        concurrent.futures.wait([future for future in futures if not future.cancel()])
        raise


def for_each(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """The function's results in order, for short calls that release the GIL."""
    waiting, results = list(enumerate(items))[::-1], {}

    def work() -> None:
        while True:
            try:
                number, item = waiting.pop()
            except IndexError:
                return
            results[number] = function(item)

    share(work, min(threads, len(items)), waiting.clear, None)
    return [results[number] for number in range(len(items))]
