"""Each library in a process of its own, so that no other's threads spin meanwhile. Results are checked first.

The libraries take turns for several rounds, so that a change in the machine's load affects all alike.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from .peers import PEERS
from .timing import best_time
from .workloads import Forms, by_name

_MARK = "timed: "
_SECONDS_A_TURN, _SECONDS_TO_SETTLE = 0.25, 0.05
_CHECKED_ROWS, _BLOCK_NUMBERS = 48, 1 << 24
# Ours must be close. A peer only has to be near, since expanded distances and plain sums lose digits.
_TOLERANCES = {True: {"float32": 1e-4, "float64": 1e-11}, False: {"float32": 1e-2, "float64": 1e-9}}


def _expected(workload, arrays, rows):
    """In float64: some rows of the result, then any gradients."""
    import torch

    x, *others = tensors = [torch.from_numpy(a.astype(np.result_type(a, "f8"))).requires_grad_() for a in arrays]
    forms = Forms(expanded=workload.dimension > 8)
    if workload.backward:
        for block in x.split(_BLOCK_NUMBERS // (32 * workload.columns)):
            workload.dense(torch, forms, block, *others).sum().backward()
    with torch.no_grad():
        result = workload.dense(torch, forms, x[..., rows, :], *others)
    return [result.numpy(), *[x.grad.numpy() for x in tensors if workload.backward]]


def check(workload, arrays, results, tolerance):
    rows = np.unique(np.linspace(0, workload.rows - 1, _CHECKED_ROWS).astype(int))
    results = [
        np.asarray(x.detach() if hasattr(x, "detach") else x) for x in (results if workload.backward else [results])
    ]
    found, expected = [results[0][..., rows, :], *results[1:]], _expected(workload, arrays, rows)
    if workload.neighbours:
        found = [np.take_along_axis(expected[0], found[0].astype(int), 1)]
        expected = [np.sort(expected[0])[:, : workload.neighbours]]
    for ours, exact in zip(found, expected, strict=True):
        if not (error := np.linalg.norm(ours - exact) / np.linalg.norm(exact)) < tolerance:
            raise AssertionError(f"the relative error against float64 is {error:.1e}")


def environment(peer):
    cache = Path("build", "keops", peer.replace(" ", "-")).resolve()
    cache.mkdir(parents=True, exist_ok=True)
    flags = {"CXXFLAGS": "-march=native -ffast-math"} if peer == "tuned pykeops" else {}
    return {**os.environ, **flags, "KEOPS_CACHE_FOLDER": str(cache), "PYKEOPS_VERBOSE": "0", "KEOPS_VERBOSE": "0"}


class Worker:
    """A process that times one library on request."""

    def __init__(self, peer, process, errors):
        self.peer, self.process, self.errors = peer, process, errors

    def take_turn(self, name):
        """Seconds, or the text of what went wrong."""
        time.sleep(_SECONDS_TO_SETTLE)
        print(name, file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith(_MARK):
                return json.loads(line.removeprefix(_MARK))
        self.errors.seek(0)
        sys.exit(f"the process of {self.peer} ended on {name}:\n{self.errors.read()}")


@contextlib.contextmanager
def _started(peer):
    command, pipe = [sys.executable, "-m", "benchmarks.worker", peer], subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, env=environment(peer), stdin=pipe, stdout=pipe, stderr=errors, text=True) as process,
    ):
        yield Worker(peer, process, errors)


def measure(peers, names, rounds):
    """For each workload, the best seconds of each peer. One that gets it wrong, or cannot run it, is left out."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(_started(peer)) for peer in peers]
        for name in names:
            times = {worker: [] for worker in workers}
            for worker in workers * rounds:
                if worker not in times:
                    continue
                if not isinstance(answer := worker.take_turn(name), str):
                    times[worker].append(answer)
                elif worker.peer == "pairfold":
                    sys.exit(f"pairfold failed on {name}: {answer}")
                else:
                    print(f"  {worker.peer} failed on {name}: {answer}")
                    del times[worker]
            yield {worker.peer: min(seconds) for worker, seconds in times.items()}


@functools.lru_cache(maxsize=1)
def _checked_calls(peer, name):
    workload = by_name()[name]
    calls = PEERS[peer](workload, arrays := workload.arrays())
    for call in calls:
        check(workload, arrays, call(), _TOLERANCES[peer == "pairfold"][workload.dtype])
    return calls


def serve(peer):
    for line in sys.stdin:
        try:
            answer = min(best_time(call, _SECONDS_A_TURN, least=1) for call in _checked_calls(peer, line.strip()))
        except Exception as error:
            answer = f"{error!r:.200}"
        print(f"\n{_MARK}{json.dumps(answer)}", flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
