"""What the scaling bindings cost or gain on a 3-D Gaussian product, as ratios measured in one run.

python -m benchmarks.scaling
"""

import argparse
import functools
import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np

from .timing import best_times

CHECKED_ROWS = 64


def inputs(count):
    random = np.random.default_rng(0)
    x, y = np.float32(random.normal(scale=3**-0.5, size=(2, count, 3)))
    return x, y, np.float32(random.normal(size=(count, 1)))


def gauss3(binding, x, y, b):
    return (-binding.Vi(x).sqdist(binding.Vj(y))).exp() @ b


def check(result, x, y, b):
    """Compare rows from every shard with float64."""
    for row in np.linspace(0, len(x) - 1, CHECKED_ROWS).astype(int):
        weights = np.exp(-((np.float64(x[row]) - y) ** 2).sum(1))
        np.testing.assert_allclose(result[row], weights @ b, rtol=0, atol=1e-6 * (weights @ abs(b)).item())


def compare_jax_with_numpy(count, repeats):
    import jax

    import pairfold.jax

    arrays = inputs(count)
    compiled, placed = jax.jit(functools.partial(gauss3, pairfold.jax)), jax.device_put(arrays)
    functions = [lambda: gauss3(pairfold.numpy, *arrays), lambda: compiled(*placed).block_until_ready()]
    for function in functions:
        check(np.asarray(function()), *arrays)
    plain, jitted = best_times(functions, repeats)
    print(
        f"M = N = {count:,}: NumPy {plain * 1e3:.1f} ms, JAX under jit {jitted * 1e3:.1f} ms, "
        f"{jitted / plain:.2f} times as long (target: at most 1.20)"
    )


def run_rank(rank, ranks, store, count, repeats):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    import pairfold.torch

    torch.set_num_threads(1)
    pairfold.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(minutes=5), ranks, rank)
    mesh, arrays = init_device_mesh("cpu", (ranks,)), inputs(count)
    plain = [torch.from_numpy(x) for x in arrays]
    sharded = [distribute_tensor(x, mesh, [Shard(0)]) for x in plain]

    def alone():
        """One process with plain tensors, while the others wait."""
        result = gauss3(pairfold.torch, *plain) if rank == 0 else None
        dist.barrier()
        return result

    def together():
        result = gauss3(pairfold.torch, *sharded)
        dist.barrier()
        return result

    for result in (alone(), together().full_tensor()):
        if rank == 0:
            check(result.numpy(), *arrays)
    dist.barrier()
    one, several = best_times([alone, together], repeats)
    if rank == 0:
        print(
            f"M = N = {count:,}: one thread {one * 1e3:.1f} ms, {ranks} single-threaded ranks {several * 1e3:.1f} ms, "
            f"{one / several:.2f} times as fast (target for 2 ranks at 100,000: at least 1.70)"
        )
    dist.destroy_process_group()


def compare_ranks_with_one(ranks, count, repeats):
    import torch.multiprocessing

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (ranks, Path(folder, "store").as_uri(), count, repeats), ranks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax-points", type=int, default=10_000)
    parser.add_argument("--rank-points", type=int, default=100_000)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    compare_jax_with_numpy(options.jax_points, repeats=20)
    compare_ranks_with_one(options.ranks, options.rank_points, repeats=3)


if __name__ == "__main__":
    main()
