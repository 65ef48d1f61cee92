"""One library in a process of its own, so that no other's threads spin meanwhile. Results are checked first.

python -m benchmarks.worker PEER WORKLOAD...
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from .peers import PEERS
from .timing import best_time
from .workloads import Forms, by_name

_MARK = "timed: "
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


def measure(peer, *names):
    """The seconds that a peer takes on each workload. One that it gets wrong, or cannot run, is left out."""
    command = [sys.executable, "-m", "benchmarks.worker", peer, *names]
    done = subprocess.run(command, env=environment(peer), capture_output=True, text=True)
    times = dict(json.loads(line.removeprefix(_MARK)) for line in done.stdout.splitlines() if line.startswith(_MARK))
    if done.returncode:
        name, *rest = names[len(times) :]
        if peer == "pairfold":
            sys.exit(f"pairfold failed on {name}:\n{done.stderr}")
        print(f"  {peer} failed on {name}: {(done.stderr.strip().splitlines() or ['no message'])[-1][:150]}")
        times |= measure(peer, *rest) if rest else {}
    return times


def main(peer, *names):
    for name in names:
        workload, seconds = by_name()[name], []
        arrays = workload.arrays()
        for call in PEERS[peer](workload, arrays):
            check(workload, arrays, call(), _TOLERANCES[peer == "pairfold"][workload.dtype])
            seconds.append(best_time(call, 0.5 if len(names) > 1 else 1.5))
        print(f"\n{_MARK}{json.dumps([name, min(seconds)])}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
