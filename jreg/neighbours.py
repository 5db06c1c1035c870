"""A scikit-learn classifier, over `jreg.tangent`."""

import math
from typing import Any, Self

import numpy as np
from sklearn import base
from sklearn.utils import multiclass, validation

from jreg import checks, tangent
from jreg.tangent.distances import check_sides


class TangentNeighbors(base.ClassifierMixin, base.BaseEstimator):
    """Classifies an image by a vote of those that are nearest in tangent distance.

    X is [row, height, width], with or without channels, or else flat rows. Of tied classes, the one
    with the nearest neighbour wins.

    Args:
        n_neighbors: how many vote.
        image_shape: that of a flat row. By default it is a square.
        sides, smoothing, candidates: as in `tangent.nearest`.

    Attributes:
        classes_: the labels.
        index_: the `tangent.Index` of the training images.
    """

    def __init__(
        self,
        n_neighbors: int = 1,
        *,
        image_shape: tuple[int, ...] | None = None,
        sides: int = 2,
        smoothing: float = 0.5,
        candidates: int | None = 100,
    ) -> None:
        self.n_neighbors, self.image_shape = n_neighbors, image_shape
        self.sides, self.smoothing, self.candidates = sides, smoothing, candidates

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Keep the images X, and their labels y [row]."""
        checks.count("n_neighbors", self.n_neighbors)
        check_sides(self.sides)
        X, y = validation.validate_data(self, X, y, dtype=np.float32, allow_nd=True)
        multiclass.check_classification_targets(y)
        self.classes_, self._labels = np.unique(y, return_inverse=True)
        square = (math.isqrt(X.shape[1]),) * 2
        shape = X.shape[1:] if X.ndim > 2 else self.image_shape or square
        self.index_ = tangent.Index(_images(X, shape), self.smoothing)
        return self

    def kneighbors(self, X: Any, n_neighbors: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The distances and the indices of each row's neighbours: [row, neighbour] each."""
        validation.check_is_fitted(self, "index_")
        X = validation.validate_data(self, X, dtype=np.float32, allow_nd=True, reset=False)
        count = self.n_neighbors if n_neighbors is None else n_neighbors
        images = X if X.ndim > 2 else _images(X, self.index_.shape)
        found = self.index_.search(images, count, sides=self.sides, candidates=self.candidates)
        return np.array(found.distances), np.array(found.indices)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's share of the votes, [row, class]. A tie is broken by a rounding error."""
        indices = self.kneighbors(X)[1]
        labels, rows = self._labels[indices], np.arange(len(indices))[:, None]
        votes = np.zeros((len(labels), len(self.classes_)))
        np.add.at(votes, (rows, labels), 1)
        first = votes[rows, labels].argmax(1, keepdims=True)
        votes[rows, labels[rows, first]] *= 1 + 1e-12
        return votes / votes.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """The labels, [row]."""
        shares = self.predict_proba(X)
        return self.classes_[shares.argmax(1)]


def _images(X: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if -1 not in shape and math.prod(shape) != X[0].size:
        raise ValueError(f"rows of {X[0].size} features are no images of {shape}: set image_shape")
    return X.reshape(len(X), *shape)
