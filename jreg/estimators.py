"""scikit-learn estimators: for tables, over `jreg.tabular`; for sparse codes; and for images."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import base, utils
from sklearn.utils import multiclass, validation

from jreg import tabular
from jreg.neighbours import TangentNeighbors
from jreg.reading import tables
from jreg.reading.blocks import Style, bare, named
from jreg.tabular.scores import Forecast
from jreg.transformer import SparseCoding

__all__ = ["Classifier", "Regressor", "SparseCoding", "TangentNeighbors"]


class _Estimator(base.MultiOutputMixin, base.BaseEstimator):
    _task: str
    _had_names: bool

    def __init__(
        self,
        *,
        random_state: Any = 0,
        time_budget: float | None = None,
        drop: Any = None,
        time: str | None = None,
        read: Mapping[str, str] | None = None,
        decimal: str | None = None,
        dates: str | None = None,
        missing: Any = None,
        report: bool = False,
    ) -> None:
        self.random_state, self.time_budget, self.report = random_state, time_budget, report
        self.drop, self.time, self.read = drop, time, read
        self.decimal, self.dates, self.missing = decimal, dates, missing

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.non_deterministic = self.time_budget is not None
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train on X [row, column] and y [row] or [row, target], leaving out rows that lack a y.

        Rows with equal `groups` are held out together.
        """
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        table = self._table(X, reset=True)
        self._names = list(table.columns)

        def add(name: str, values: Any) -> str:
            values = values if isinstance(values, pd.Categorical) else np.asarray(values)
            if values.shape != (len(table),):
                raise ValueError(f"{name} has shape {values.shape}, but X has {len(table)} rows")
            (name,), taken = named([name]), set(map(bare, table.columns))
            while bare(name) in taken:
                name += "'"
            table[name] = values
            return name

        targets = [add(name, values) for name, values in self._targets(_columns(y))]
        given = {"weight": sample_weight, "group": groups}
        roles: Any = {role: add(role, own) for role, own in given.items() if own is not None}
        options = self.get_params(deep=False)
        seed = options.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = utils.check_random_state(seed).randint(2**31)
        self.model_ = tabular.fit(
            table, targets, task=self._task, seed=int(seed) % 2**31, **roles, **options
        )
        return self

    def _targets(self, columns: list[tuple[str, np.ndarray]]) -> list[tuple[str, Any]]:
        return columns

    def _table(self, X: Any, reset: bool = False) -> pd.DataFrame:
        """X with names: its own if it has them and had them in training, and else by position."""
        has_names = hasattr(X, "columns") and (reset or self._had_names)
        if has_names and reset:
            validation.validate_data(self, X, skip_check_array=True)
        elif not has_names:
            X = np.array(X, object) if isinstance(X, list) else X
            X = utils.check_array(X, dtype=None, ensure_all_finite="allow-nan", estimator=self)
            validation.validate_data(self, X, reset=reset, skip_check_array=True)
        if reset:
            self._had_names = has_names
        table = tables.of_frame(X, Style()).frame
        return table if has_names or reset else table.set_axis(self._names, axis=1)

    def _forecasts(self, X: Any, level: float | None = None) -> list[Forecast]:
        validation.check_is_fitted(self, "model_")
        style = {"decimal": self.decimal, "dates": self.dates}
        blocks = [own for _, own in self.model_.forecasts(self._table(X), level, style=style)]
        return [Forecast.joined(parts) for parts in zip(*blocks, strict=True)]


class Classifier(base.ClassifierMixin, _Estimator):
    """A calibrated ensemble of networks for classes. X is a pandas or Polars frame, or an array.

    The parameters are those of `jreg.tabular.fit`, with `random_state` for its `seed`.

    Attributes:
        classes_: the labels, sorted; for several targets, a list of such arrays.
        model_: the `jreg.tabular.Model`, which can be saved for the command line.
    """

    _task = "classification"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def classes_(self) -> Any:
        return _unless_several(self._classes(), list)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest labels: [row], or [row, target]."""
        pairs = zip(self._probabilities(X), self._classes(), strict=True)
        return _unless_several([labels[p.argmax(1)] for p, labels in pairs], np.column_stack)

    def predict_proba(self, X: Any) -> Any:
        """Probabilities [row, class] in the order of `classes_`; for several targets, a list."""
        return _unless_several(self._probabilities(X), list)

    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`."""
        return _unless_several(list(map(np.log, self._probabilities(X))), list)

    def _targets(self, columns: list[tuple[str, np.ndarray]]) -> list[tuple[str, Any]]:
        self._labels, coded = [], []
        for name, values in columns:
            known, codes = ~pd.isna(values), np.full(len(values), -1)
            present = values[known]
            if present.dtype == object and not any(isinstance(v, str) for v in present):
                present = np.array(present.tolist())  # numbers or booleans, beside their gaps
            multiclass.check_classification_targets(present)
            labels, codes[known] = np.unique(present, return_inverse=True)
            self._labels.append(labels)
            coded.append((name, pd.Categorical.from_codes(codes, _texts(labels))))
        return coded

    def _places(self) -> list[np.ndarray]:
        """For each target, where the model has each of y's labels. Rows of weight 0 bring none."""
        pairs: Any = zip(self.model_.schema.targets, self._labels, strict=True)
        return [pd.Index(t.labels).get_indexer(_texts(own)) for t, own in pairs]

    def _classes(self) -> list[np.ndarray]:
        return [own[at >= 0] for at, own in zip(self._places(), self._labels, strict=True)]

    def _probabilities(self, X: Any) -> list[np.ndarray]:
        pairs = zip(self._forecasts(X), self._places(), strict=True)
        return [forecast.values[:, at[at >= 0]] for forecast, at in pairs]


class Regressor(base.RegressorMixin, _Estimator):
    """An ensemble of networks for amounts, with conformal intervals. See `Classifier`."""

    _task = "regression"

    def predict(self, X: Any) -> np.ndarray:
        """The expected targets: [row], or [row, target]."""
        return _unless_several([f.values for f in self._forecasts(X)], np.column_stack)

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """The ends of intervals that hold this share of targets: [row, 2] or [row, target, 2]."""
        ends = [np.transpose(np.array(own[1:])) for own in self._forecasts(X, level)]
        return _unless_several(ends, lambda each: np.stack(each, 1))


def _columns(y: Any) -> list[tuple[str, np.ndarray]]:
    """Each target's name and values."""
    y = y.to_pandas() if hasattr(y, "to_pandas") else y
    if isinstance(y, pd.Series):
        y = y.to_frame(y.name or "y")
    if isinstance(y, pd.DataFrame):
        return [(str(name), np.asarray(column)) for name, column in y.items()]
    if hasattr(y, "toarray") or np.ndim(values := np.asarray(y)) not in (1, 2):
        raise ValueError("y must be a dense array [row] or [row, target]")
    if values.dtype.kind == "U" and "nan" in values:  # a list's NaN among texts stays missing
        values = np.array(y, object)
    return [("y", values)] if values.ndim == 1 else [(f"y{k}", v) for k, v in enumerate(values.T)]


def _texts(labels: np.ndarray) -> list[str]:
    """A name for each label that a table would read as it is, and as no other."""
    plain = [str(label).strip() for label in labels]
    return (
        plain if all(plain) and len(set(plain)) == len(plain) else list(map(repr, map(str, labels)))
    )


def _unless_several(each: list[Any], join: Any) -> Any:
    return each[0] if len(each) == 1 else join(each)
