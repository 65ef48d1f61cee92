"""Looking for cliffs: points where tuned pykeops is faster, or where the cost of an operation doubles.

python -m benchmarks.sweeps [--plot FILE]
"""

import argparse
import itertools

from .timing import ms
from .worker import measure
from .workloads import SHAPES, SWEEPS, by_name

PEER = "tuned pykeops"


def run(names):
    ours, theirs = {}, {}
    for name, times in zip(names, measure(("pairfold", PEER), names, rounds=3), strict=True):
        ours[name] = times["pairfold"]
        line = f"{name:36}{ms(ours[name]):>10}{ours[name] / by_name()[name].pairs * 1e9:10.3f} ns a pair"
        if PEER in times:
            theirs[name] = times[PEER]
            ratio = theirs[name] / ours[name]
            line += f"{ratio:8.1f}x {PEER}" + ("  CLIFF: it is faster" if ratio < 1 else "")
        print(line, flush=True)
    return ours, theirs


def plot(path, results):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for panel, sweep, label in zip(panels, "ND", ("points on each side (D = 3)", "features D")):
        for library, times in zip(("pairfold", PEER), results[sweep]):
            points = {
                n: w.pairs / times[key] for n, (w, _) in SWEEPS[sweep].items() if (key := f"{sweep} = {n}") in times
            }
            panel.loglog(*zip(*points.items()), "o-", label=library)
        panel.set(xlabel=label, ylabel="pairs a second")
        panel.grid(alpha=0.3)
    panels[0].legend()
    figure.suptitle("exp(−‖x − y‖²) @ b in float32")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", default="build/speed.png")
    options, results = parser.parse_args(), {}
    for sweep, points in SWEEPS.items():
        ours, _ = results[sweep] = run([f"{sweep} = {n}" for n in points])
        costs = [ours[f"{sweep} = {n}"] / workload.pairs / operations for n, (workload, operations) in points.items()]
        jump, at = max((b / a, n) for (a, b), n in zip(itertools.pairwise(costs), list(points)[1:]))
        print(f"  largest rise in the cost of an operation: {jump:.2f}x, at {at}{'  CLIFF' * (jump >= 2)}\n")
    run(list(SHAPES))
    plot(options.plot, results)


if __name__ == "__main__":
    main()
