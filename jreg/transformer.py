"""A scikit-learn transformer, over `jreg.sparse`."""

from typing import Any, Self

import numpy as np
from sklearn import base, utils
from sklearn.utils import metaestimators, validation

from jreg import checks, keys, sparse


class SparseCoding(base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, base.BaseEstimator):
    """Learns a dictionary, and codes rows by the rule that it was learned with.

    Args:
        n_atoms: by default, twice the number of features.
        method: `online` or `alternation`, which code by the lasso, or `ksvd`, which codes by OMP.
        strength: the lasso's. By default 1.2 times the root mean square of X (Mairal et al. 2010).
        n_nonzero: OMP's. By default a tenth of the features.
        iterations: the steps or iterations of the method, if not its default.
        random_state: fixes the first atoms and the order of the batches.

    Attributes:
        components_: the dictionary, [atom, feature].
        strength_, n_nonzero_: the one that `transform` uses, and None.
        learned_: the method's `jreg.sparse.Learned`, with its history.
    """

    def __init__(
        self,
        n_atoms: int | None = None,
        *,
        method: str = "online",
        strength: float | None = None,
        n_nonzero: int | None = None,
        iterations: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_atoms, self.method, self.random_state = n_atoms, method, random_state
        self.strength, self.n_nonzero, self.iterations = strength, n_nonzero, iterations

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from X [row, feature]."""
        X, n_atoms = self._begin(X)
        learn: Any = getattr(sparse, self.method)
        rule = self.n_nonzero_ or self.strength_
        length = () if self.iterations is None else (self.iterations,)
        return self._keep(learn(self._key(), X, n_atoms, rule, *length))

    @metaestimators.available_if(lambda self: self.method == "online")
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Go on learning, for one pass over X [row, feature]."""
        past = getattr(self, "learned_", None)
        X, n_atoms = (self._checked(X), len(self.components_)) if past else self._begin(X)
        return self._keep(sparse.online(self._key(), [X], n_atoms, self.strength_, init=past))

    def transform(self, X: Any) -> np.ndarray:
        """The codes, [row, atom]."""
        validation.check_is_fitted(self, "components_")
        if self.n_nonzero_:
            return np.array(sparse.omp(self.components_, self._checked(X), self.n_nonzero_).codes)
        return np.array(sparse.lasso(self.components_, self._checked(X), self.strength_).codes)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The signals, [row, feature], that have the codes X."""
        validation.check_is_fitted(self, "components_")
        return utils.check_array(X) @ self.components_

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _begin(self, X: Any) -> tuple[np.ndarray, int]:
        checks.choice("method", self.method, ("online", "alternation", "ksvd"))
        unused = "strength" if self.method == "ksvd" else "n_nonzero"
        if getattr(self, unused) is not None:
            raise ValueError(f"method={self.method!r} takes no {unused}")
        X = self._checked(X, reset=True)
        n_atoms = 2 * X.shape[1] if self.n_atoms is None else self.n_atoms
        checks.count("n_atoms", n_atoms)
        self.strength_: Any = self.strength
        self.n_nonzero_: Any = self.n_nonzero
        if self.method == "ksvd" and self.n_nonzero is None:
            self.n_nonzero_ = min(max(X.shape[1] // 10, 1), n_atoms)
        elif self.method != "ksvd" and self.strength is None:
            self.strength_ = 1.2 * float(np.sqrt(np.einsum("ij,ij", X, X, dtype=float) / X.size))
        return X, n_atoms

    def _checked(self, X: Any, reset: bool = False) -> np.ndarray:
        return validation.validate_data(self, X, dtype=np.float32, reset=reset)

    def _key(self) -> Any:
        return keys.key(utils.check_random_state(self.random_state).randint(2**31))

    def _keep(self, learned: sparse.Learned) -> Self:
        self.learned_, self.components_ = learned, np.array(learned.dictionary)
        return self
