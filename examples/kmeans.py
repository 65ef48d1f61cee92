"""Lloyd's k-means. Each assignment is one argmin over all pairs of a point and a centre."""

import numpy as np
from matplotlib.figure import Figure

from pairfold.numpy import Vi, Vj


def nearest(x, centres):
    return Vi(x).sqdist(Vj(centres)).argmin(axis=1)[:, 0]


def kmeans(x, clusters, steps=30):
    """The label of each point, and the centres."""
    centres = np.random.default_rng(0).choice(x, clusters, replace=False)
    for _ in range(steps):
        labels = nearest(x, centres)
        counts = np.bincount(labels, minlength=clusters)
        totals = np.stack([np.bincount(labels, feature, clusters) for feature in x.T], axis=1)
        centres[counts > 0] = totals[counts > 0] / counts[counts > 0, None]
    return nearest(x, centres), centres


def main(picture="kmeans.png", points=1_000_000, clusters=200):
    rng = np.random.default_rng(0)
    angles = 4 * np.pi * np.sqrt(rng.random(points))
    spiral = angles[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    x = (spiral + 0.7 * rng.normal(size=(points, 2))).astype(np.float32)

    labels, centres = kmeans(x, clusters)
    print(f"mean distance to the nearest centre: {np.linalg.norm(x - centres[labels], axis=1).mean():.3f}")

    figure = Figure(figsize=(7, 7), layout="constrained")
    plot = figure.subplots()
    plot.scatter(*x[:100_000].T, c=labels[:100_000] % 20, cmap="tab20", s=2, linewidths=0)
    plot.scatter(*centres.T, c="black", s=10)
    plot.set(title=f"{points:,} points in {clusters} clusters", aspect="equal")
    figure.savefig(picture)
    print(f"saved {picture}")
    return x, labels, centres


if __name__ == "__main__":
    main()
