"""Nearest neighbours among points on disk, which are read one chunk at a time."""

import tempfile

import dask.array as da
import numpy as np

from pairfold.dask import Vi, Vj

POINTS, CHUNK, FEATURES = 400_000, 50_000, 16


def main(folder):
    random = da.random.default_rng(0)
    da.to_npy_stack(folder, random.random((POINTS, FEATURES), np.float32, chunks=(CHUNK, FEATURES)))

    points = da.from_npy_stack(folder, mmap_mode="r")
    planted = np.arange(0, POINTS, 4001)
    queries = points[planted] + np.float32(0.01)

    # This builds a graph and computes nothing. With a distributed.Client open, the graph runs on its cluster.
    distances, indices = da.compute(*Vi(queries).sqdist(Vj(points)).Kmin_argKmin(3, axis=1))
    print(f"the neighbours of query 1 are {indices[1]}, at distances {np.sqrt(distances[1]).round(2)}")
    assert (indices[:, 0] == planted).all()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
