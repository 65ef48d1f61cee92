"""Whether the cost of a masked Gaussian product follows the pairs kept.

python -m benchmarks.masks
"""

import functools
import os

import numpy as np

from pairfold.numpy import Vi, Vj

from .timing import best_times, ms
from .worker import environment


def inputs(count):
    rng = np.random.default_rng(0)
    return *rng.normal(scale=3**-0.5, size=(2, count, 3)).astype("f"), rng.normal(size=(count, 1)).astype("f")


def checked(product, arrays, kept):
    """`product` takes the arrays; `kept(i)` gives the slice of columns that row i meets."""
    x, y, b = arrays
    result = product(*arrays)
    for row in range(0, len(x), len(x) // 40):
        terms = np.exp(-((np.float64(x[row]) - y[kept(row)]) ** 2).sum(1)) * b[kept(row), 0]
        assert abs(result[row, 0] - terms.sum()) < 1e-5 * abs(terms).sum()
    return functools.partial(product, *arrays)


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


def block_diagonal(product, labels, blocks):
    return checked(product, inputs(len(labels)), lambda i: slice(*blocks[labels[i]]))


def main():
    os.environ.update(environment("tuned pykeops"))
    import pykeops.numpy

    arrays, (labels, blocks, in_segments), (*ranges, in_ranges) = (
        inputs(20_000),
        uneven_blocks(1000, 500),
        uneven_blocks(5000, 100),
    )
    calls = [
        checked(lambda x, y, b: gaussian(x, y) @ b, arrays, lambda i: slice(None)),
        checked(lambda x, y, b: gaussian(x, y).tril() @ b, arrays, lambda i: slice(i + 1)),
        block_diagonal(lambda x, y, b: gaussian(x, y).segments(labels) @ b, labels, blocks),
        block_diagonal(functools.partial(with_ranges, Vi, Vj, ranges[1]), *ranges),
    ]
    full, causal, segments, ours = best_times(calls, 30)
    (theirs,) = best_times(
        [block_diagonal(functools.partial(with_ranges, pykeops.numpy.Vi, pykeops.numpy.Vj, ranges[1]), *ranges)], 30
    )
    rate = 20_000**2 / full
    print(f"20,000 points: full {ms(full)}, causal {ms(causal)}, {causal / full:.2f} of it (target: at most 0.60)")
    share = in_segments / segments / rate
    print(f"1000 segments of about 500: {ms(segments)}, {share:.0%} of the dense rate (target: 70%)")
    share = in_ranges / ours / rate
    print(f"5000 ranges of about 100: {ms(ours)}, {share:.0%} of that rate, {theirs / ours:.1f}x tuned pykeops")


if __name__ == "__main__":
    main()
