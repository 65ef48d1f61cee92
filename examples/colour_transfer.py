"""Give one photograph the colours of another by entropic optimal transport, solved by Sinkhorn's iterations."""

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import pairfold
from pairfold.numpy import Vi, Vj

BLUR = 0.05


def scores(x, y, g, epsilon):
    """The logarithm of the transport plan, up to a constant in each row."""
    return (Vj(g) - 0.5 * Vi(x).sqdist(Vj(y))) / epsilon


def softmin(x, y, g, epsilon):
    return -epsilon * (scores(x, y, g, epsilon).logsumexp(axis=1) - np.float32(np.log(len(y))))


def sinkhorn(x, y, steps=60):
    """The dual potential on y. The temperature falls to BLUR², and a new value of it compiles nothing."""
    g = np.zeros_like(y[:, :1])
    for epsilon in np.geomspace(1, BLUR**2, steps).tolist() + [BLUR**2] * steps:
        g = softmin(y, x, softmin(x, y, g, epsilon), epsilon)
    return g


def main(picture="colour_transfer.png", samples=8000, stride=1):
    source, target = (load_sample_image(name)[::stride, ::stride] for name in ("china.jpg", "flower.jpg"))
    pixels, palette = (image.reshape(-1, 3).astype(np.float32) / 255 for image in (source, target))
    rng = np.random.default_rng(0)
    x, y = rng.choice(pixels, samples), rng.choice(palette, samples)

    with pairfold.progress("Sinkhorn"):
        g = sinkhorn(x, y)
        # The potential extends the plan from the sample to every pixel, which goes to the mean of its targets.
        moved = scores(pixels, y, g, BLUR**2).sumsoftmaxweight(Vj(y), axis=1)

    figure = Figure(figsize=(15, 3.7), layout="constrained")
    images = {"Source": source, "Target colours": target, "Result": moved.reshape(source.shape).clip(0, 1)}
    for plot, (title, image) in zip(figure.subplots(1, 3), images.items()):
        plot.imshow(image)
        plot.set_title(title)
        plot.set_axis_off()
    figure.savefig(picture)
    print(f"saved {picture}")
    return moved, y


if __name__ == "__main__":
    main()
