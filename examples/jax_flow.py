"""Move a cloud of points onto a ring by gradient descent, all inside one compiled JAX loop."""

import jax
import jax.numpy as jnp

from pairfold.jax import Vi, Vj

POINTS, STEPS = 1000, 40


def mean_distance(x, y):
    return (Vi(x).sqdist(Vj(y)) + 1e-6).sqrt().sum(axis=1).mean() / len(y)


def energy_distance(x, y):
    return 2 * mean_distance(x, y) - mean_distance(x, x) - mean_distance(y, y)


@jax.jit
def flow(x, y):
    def step(x, _):
        loss, gradient = jax.value_and_grad(energy_distance)(x, y)
        return x - 0.3 * len(x) * gradient, loss

    return jax.lax.scan(step, x, length=STEPS)


if __name__ == "__main__":
    angles = jnp.linspace(0, 2 * jnp.pi, POINTS, endpoint=False)
    ring = jnp.stack([jnp.cos(angles), jnp.sin(angles)], 1)
    cloud, losses = flow(0.3 * jax.random.normal(jax.random.key(0), (POINTS, 2)) + 1, ring)
    print(f"energy distance: {losses[0]:.4f} at the start, {losses[-1]:.4f} after {STEPS} steps")
    print(f"mean radius: {jnp.linalg.norm(cloud, axis=1).mean():.2f}")
    assert losses[-1] < losses[0] / 100
