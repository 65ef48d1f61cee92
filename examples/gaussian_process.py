"""Gaussian-process regression with the exact kernel, which is solved by conjugate gradients and never stored."""

import numpy as np
from matplotlib.figure import Figure

import pairfold
from pairfold.kernels import matern

LENGTHSCALE, NOISE = 0.25, 0.3


def truth(x):
    return np.sin(9 * x[:, 0] * x[:, 1] + 3 * x[:, 0]) * np.cos(5 * x[:, 1])


def posterior_mean(x, observed, queries):
    weights = matern(x, x, LENGTHSCALE).solve(observed, alpha=NOISE**2, precondition=300)
    return matern(queries, x, LENGTHSCALE) @ weights


def main(picture="gaussian_process.png", points=10_000, side=150):
    rng = np.random.default_rng(0)
    x = rng.random((points, 2))
    observed = truth(x) + NOISE * rng.normal(size=points)
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, side)] * 2), axis=-1).reshape(-1, 2)

    with pairfold.progress("solve"):
        mean = posterior_mean(x, observed, grid)
    error = mean - truth(grid)
    print(f"root-mean-square error {np.sqrt(np.mean(error**2)):.3f}, from observations with noise {NOISE}")

    figure = Figure(figsize=(13, 4.2), layout="constrained")
    axes, colours = figure.subplots(1, 3), {"cmap": "RdBu_r", "vmin": -1.2, "vmax": 1.2}
    axes[0].scatter(*x.T, c=observed, s=5, linewidths=0, **colours)
    for plot, values in zip(axes[1:], (mean, truth(grid))):
        image = plot.imshow(values.reshape(side, side), origin="lower", extent=(0, 1, 0, 1), **colours)
    for plot, title in zip(axes, [f"{points:,} noisy observations", "Posterior mean", "True function"]):
        plot.set(title=title, aspect="equal", xlim=(0, 1), ylim=(0, 1))
    figure.colorbar(image)
    figure.savefig(picture)
    print(f"saved {picture}")
    return x, observed, grid, mean


if __name__ == "__main__":
    main()
