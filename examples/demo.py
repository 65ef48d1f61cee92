"""Every pixel of a photograph as a point in colour space: k-means, then a Gaussian density over all pairs."""

import time

import numpy as np
from kmeans import kmeans
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import pairfold
from pairfold.numpy import Vi, Vj

COLOURS, BANDWIDTH = 12, 0.05


def density(x):
    kernel = (Vi(x).sqdist(Vj(x)) * (-0.5 / BANDWIDTH**2)).exp()
    # With no pair skipped, the rate that is printed counts work that was done.
    return kernel.sum(axis=1, prune=False)[:, 0] / len(x)


def draw(photograph, quantised, densities, picture):
    figure = Figure(figsize=(15, 3.7), layout="constrained")
    axes = figure.subplots(1, 3)
    axes[0].imshow(photograph)
    axes[1].imshow(quantised)
    figure.colorbar(axes[2].imshow(densities, norm=LogNorm(), cmap="magma"), shrink=0.9)
    for plot, title in zip(axes, ["Photograph", f"k-means: {COLOURS} colours", "How common each pixel's colour is"]):
        plot.set_title(title)
        plot.set_axis_off()
    figure.savefig(picture)


def main(picture="demo.png", stride=1):
    photograph = load_sample_image("china.jpg")[::stride, ::stride]
    pixels = photograph.reshape(-1, 3).astype(np.float32) / 255
    print(f"{len(pixels):,} pixels, {pairfold.get_num_threads()} threads")

    labels, palette = kmeans(pixels, COLOURS)
    print(f"k-means: {COLOURS} colours, root-mean-square error {np.sqrt(np.mean((palette[labels] - pixels) ** 2)):.3f}")

    start = time.perf_counter()
    with pairfold.progress("density"):
        densities = density(pixels)
    seconds, pairs = time.perf_counter() - start, len(pixels) ** 2
    print(f"density: {pairs:,} pairs in {seconds:.1f} s, {pairs / seconds / 1e9:.2f} billion pairs per second")
    dense_bytes = pairs * pixels.itemsize
    print(f"the dense matrix would need {dense_bytes / 1e9:,.0f} GB; the pixels take {pixels.nbytes / 1e6:.1f} MB")

    draw(photograph, palette[labels].reshape(photograph.shape), densities.reshape(photograph.shape[:2]), picture)
    print(f"saved {picture}")
    return pixels, densities


if __name__ == "__main__":
    main()
