"""Whether the cost of a masked Gaussian product follows the pairs kept.

python -m benchmarks.masks
"""

import functools
import os

import numpy as np

from pairfold.numpy import Vi, Vj

from .timing import best_time, ms
from .worker import environment


def inputs(count):
    rng = np.random.default_rng(0)
    return *rng.normal(scale=3**-0.5, size=(2, count, 3)).astype("f"), rng.normal(size=(count, 1)).astype("f")


def timed(product, arrays, kept):
    """`product` takes the arrays; `kept(i)` gives the slice of columns that row i meets."""
    x, y, b = arrays
    result = product(*arrays)
    for row in range(0, len(x), len(x) // 40):
        terms = np.exp(-((np.float64(x[row]) - y[kept(row)]) ** 2).sum(1)) * b[kept(row), 0]
        assert abs(result[row, 0] - terms.sum()) < 1e-5 * abs(terms).sum()
    return best_time(functools.partial(product, *arrays))


def gaussian(x, y):
    return (-Vi(x).sqdist(Vj(y))).exp()


def uneven_blocks(count, typical):
    sizes = np.random.default_rng(0).integers(typical // 5, 2 * typical - typical // 5, count)
    ends = np.cumsum(sizes)
    return np.repeat(np.arange(count), sizes), np.stack([ends - sizes, ends], 1), int(sizes @ sizes)


def with_ranges(Vi, Vj, blocks, x, y, b):
    K, half = (-Vi(x).sqdist(Vj(y))).exp(), (blocks, np.arange(1, len(blocks) + 1), blocks)
    K.ranges = half + half
    return K @ b


def main():
    arrays = inputs(20_000)
    full = timed(lambda x, y, b: gaussian(x, y) @ b, arrays, lambda i: slice(None))
    causal = timed(lambda x, y, b: gaussian(x, y).tril() @ b, arrays, lambda i: slice(i + 1))
    print(f"20,000 points: full {ms(full)}, causal {ms(causal)}, {causal / full:.2f} of it (target: at most 0.60)")
    rate = 20_000**2 / full

    labels, blocks, pairs = uneven_blocks(1000, 500)
    seconds = timed(
        lambda x, y, b: gaussian(x, y).segments(labels) @ b, inputs(len(labels)), lambda i: slice(*blocks[labels[i]])
    )
    print(f"1000 segments of about 500: {ms(seconds)}, {pairs / seconds / rate:.0%} of the dense rate (target: 70%)")

    os.environ.update(environment("tuned pykeops"))
    import pykeops.numpy

    labels, blocks, pairs = uneven_blocks(5000, 100)
    ours, theirs = (
        timed(functools.partial(with_ranges, *pair, blocks), inputs(len(labels)), lambda i: slice(*blocks[labels[i]]))
        for pair in ((Vi, Vj), (pykeops.numpy.Vi, pykeops.numpy.Vj))
    )
    share = pairs / ours / rate
    print(f"5000 ranges of about 100: {ms(ours)}, {share:.0%} of that rate, {theirs / ours:.1f}x tuned pykeops")


if __name__ == "__main__":
    main()
