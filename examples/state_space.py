"""The convolution kernels of diagonal state-space models, as in S4, from one batched complex Cauchy sum.

The bilinear rule turns x' = Λx + u, y = Re(c·x) into a recurrence with the poles a = (1 + ΔΛ/2) / (1 − ΔΛ/2).
At a root of unity z, the spectrum of its first L outputs is Σₙ cₙ (1 − aₙᴸ) / ((1 − z)/Δ − (1 + z) Λₙ/2).
"""

import numpy as np
from matplotlib.figure import Figure

from pairfold.numpy import LazyTensor


def convolution_kernels(eigenvalues, c, steps, length):
    """(channels, length), from eigenvalues (modes,), output weights (channels, modes) and steps Δ (channels, 1)."""
    poles = (1 + steps * eigenvalues / 2) / (1 - steps * eigenvalues / 2)
    z = LazyTensor(np.exp(-2j * np.pi * np.arange(length) / length)[:, None, None])
    residues = LazyTensor((c * (1 - poles**length))[:, None, :, None])
    step = LazyTensor(steps[:, :, None, None])

    cauchy = residues / ((1 - z) / step - (1 + z) * LazyTensor(eigenvalues[None, :, None] / 2))
    return np.fft.ifft(cauchy.sum(axis=2)[..., 0]).real


def main(picture="state_space.png", channels=256, modes=64, length=16_384):
    rng = np.random.default_rng(0)
    eigenvalues = -0.5 + 1j * np.pi * np.arange(modes)
    c = (rng.normal(size=(channels, modes)) + 1j * rng.normal(size=(channels, modes))) / (1 + np.arange(modes))
    steps = np.geomspace(2, 40, channels)[:, None] / length

    kernels = convolution_kernels(eigenvalues, c, steps, length)
    print(f"the dense Cauchy array would need {channels * length * modes * 16 / 1e9:.1f} GB")

    figure = Figure(figsize=(10, 6), layout="constrained")
    axes = figure.subplots(3, sharex=True)
    for plot, channel in zip(axes, [0, channels // 2, channels - 1]):
        plot.plot(kernels[channel], linewidth=0.8)
        plot.set_title(f"Channel {channel}, step {steps[channel, 0]:.1e}")
    axes[-1].set_xlabel("lag")
    figure.savefig(picture)
    print(f"saved {picture}")
    return eigenvalues, c, steps, kernels


if __name__ == "__main__":
    main()
