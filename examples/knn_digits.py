"""Classify the handwritten digits that scikit-learn ships by a vote among their nearest neighbours."""

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from pairfold.numpy import Vi, Vj

NEIGHBOURS = 3


def main(picture="knn_digits.png"):
    images, digits = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(0).permutation(len(images)), [1200])

    neighbours = train[Vi(images[test]).sqdist(Vj(images[train])).argKmin(NEIGHBOURS, axis=1)]
    votes = (digits[neighbours][:, :, None] == np.arange(10)).sum(axis=1)
    predicted = votes.argmax(axis=1)
    right = predicted == digits[test]
    print(f"{right.sum()} of {len(test)} held-out digits are right: {right.mean():.1%}")

    shown = [*np.flatnonzero(right)[:8], *np.flatnonzero(~right)[:4]]
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    figure.suptitle(f"Held-out digits with their predictions, mistakes in red, above their {NEIGHBOURS} neighbours")
    for column, k in zip(figure.subplots(1 + NEIGHBOURS, len(shown)).T, shown):
        title = f"{predicted[k]}" if right[k] else f"{predicted[k]}, not {digits[test[k]]}"
        column[0].set_title(title, color="black" if right[k] else "red")
        for plot, index in zip(column, [test[k], *neighbours[k]]):
            plot.imshow(images[index].reshape(8, 8), cmap="Blues" if plot is column[0] else "Greys")
            plot.set(xticks=[], yticks=[])
    figure.savefig(picture)
    print(f"saved {picture}")
    return right.mean()


if __name__ == "__main__":
    main()
