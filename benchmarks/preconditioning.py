"""How many kernel products a Gaussian-process solve takes, with and without the preconditioner.

python -m benchmarks.preconditioning [--points N] [--rank R]
"""

import argparse
import sys
import time

import numpy as np

import pairfold
from pairfold.numpy import Vi, Vj

NOISE_VARIANCE, EPS, TARGET = 0.01, 1e-6, 3


def dense_residual(x: np.ndarray, solution: np.ndarray, b: np.ndarray) -> float:
    """The root-mean-square residual, by NumPy alone, a block of rows at a time."""
    blocks = np.array_split(x, len(x) // 200 + 1)
    image = np.concatenate([np.exp(-((rows[:, None] - x) ** 2).sum(-1)) @ solution for rows in blocks])
    return float(np.sqrt(np.mean((image + NOISE_VARIANCE * solution - b) ** 2)))


def products_needed(x: np.ndarray, b: np.ndarray, rank: int) -> float:
    """Every pair that pairfold visits counts, the preconditioner's included, in units of one product."""
    pairs, start = [0], time.perf_counter()
    with pairfold.progress(lambda done, total: pairs.append(done)):
        solution = (-Vi(x).sqdist(Vj(x))).exp().solve(b, alpha=NOISE_VARIANCE, eps=EPS, precondition=rank)
    seconds, products, residual = time.perf_counter() - start, pairs[-1] / len(x) ** 2, dense_residual(x, solution, b)
    if not residual < 2 * EPS:
        sys.exit(f"rank {rank}: the residual is {residual:.1e}, which misses eps={EPS}")
    print(f"rank {rank:4}: {products:7.1f} products, {seconds:6.1f} s, residual {residual:.1e}")
    return products


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=int, default=20_000)
    parser.add_argument("--rank", type=int, default=200)
    options, random = parser.parse_args(), np.random.default_rng(0)
    x = random.normal(scale=3**-0.5, size=(options.points, 3))
    b = np.sin(3 * x).sum(1) + random.normal(scale=NOISE_VARIANCE**0.5, size=options.points)
    print(f"Gaussian kernel on {options.points} 3-D points in float64, noise variance {NOISE_VARIANCE}")
    ratio = products_needed(x, b, 0) / products_needed(x, b, options.rank)
    print(f"{ratio:.1f}x fewer products (target {TARGET}x: {'met' if ratio >= TARGET else 'MISSED'})")


if __name__ == "__main__":
    main()
