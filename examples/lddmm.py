"""LDDMM: bend a circle onto a flower along a geodesic of diffeomorphisms, without knowing which points match.

The geodesic follows the gradients of a Hamiltonian, so optimising its initial momentum takes second derivatives.
"""

import torch
from matplotlib.figure import Figure

from pairfold.torch import Vi, Vj

WIDTH, TIME_STEPS, RIGIDITY = 0.35, 8, 1e-4


def kernel(x, y):
    return (Vi(x).sqdist(Vj(y)) * (-0.5 / WIDTH**2)).exp()


def hamiltonian(q, p):
    return 0.5 * (p * (kernel(q, q) @ p)).sum()


def shoot(q, p, carried=None):
    """Where Euler steps along the geodesic take the points q, or other points that the flow carries."""
    for _ in range(TIME_STEPS):
        if carried is not None:
            carried = carried + kernel(carried, q) @ p / TIME_STEPS
        force, velocity = torch.autograd.grad(hamiltonian(q, p), (q, p), create_graph=True)
        q, p = q + velocity / TIME_STEPS, p - force / TIME_STEPS
    return q if carried is None else carried


def energy_distance(x, y):
    def mean_distance(a, b):
        return Vi(a).sqdist(Vj(b)).sqrt().mean(axis=1).mean()

    return 2 * mean_distance(x, y) - mean_distance(x, x) - mean_distance(y, y)


def register(source, target, iterations):
    """The initial momentum."""
    momentum = torch.zeros_like(source, requires_grad=True)
    optimiser = torch.optim.LBFGS([momentum], max_iter=iterations, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = energy_distance(shoot(source, momentum), target) + RIGIDITY * hamiltonian(source, momentum)
        value.backward(inputs=[momentum])
        return value

    optimiser.step(loss)
    return momentum


def draw(source, target, moved, grid, picture):
    figure = Figure(figsize=(7, 7), layout="constrained")
    plot = figure.subplots()
    for line in [*grid[::4], *grid.transpose(0, 1)[::4]]:
        plot.plot(*line.T, color="0.8", linewidth=0.7)
    plot.plot(*source.T, "--", label="source")
    plot.plot(*target.T, linewidth=6, alpha=0.4, label="target")
    plot.plot(*moved.T, color="black", linewidth=1.2, label="deformed source")
    plot.set(title="LDDMM registration, and the grid that it deforms", aspect="equal")
    plot.legend()
    figure.savefig(picture)


def main(picture="lddmm.png", points=1000, iterations=60):
    angles = torch.arange(points)[:, None] * (2 * torch.pi / points)
    circle = torch.cat([angles.cos(), angles.sin()], dim=1)
    source, target = (0.8 * circle).requires_grad_(), circle * (1 + 0.3 * (5 * angles).cos()) + 0.1

    momentum = register(source, target, iterations)
    moved = shoot(source, momentum).detach()
    before, after = (energy_distance(x, target).item() for x in (source, moved))
    print(f"energy distance to the target: {before:.2e} before, {after:.2e} after")

    ticks = torch.linspace(-1.6, 1.6, 101)
    grid = shoot(source, momentum, torch.cartesian_prod(ticks, ticks)).detach().reshape(101, 101, 2)
    draw(source.detach(), target, moved, grid, picture)
    print(f"saved {picture}")
    return moved, target


if __name__ == "__main__":
    main()
