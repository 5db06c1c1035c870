"""A recipe's model on data of one schema: its variables, its predictions and their scores."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jreg import hashing, keys, losses, metrics
from jreg.metrics import DatasetMetric, ModelMetric, RowFunction
from jreg.models import modes
from jreg.training import dataset, linen, tracing, value_checks
from jreg.training.chunking import map_chunks, on_any_rows
from jreg.training.dataset import Schema
from jreg.training.recipe import Recipe
from jreg.training.structure import Structure

_MAX_CHUNK, _CHUNK_ELEMENTS = 128, 1 << 19  # rows and inputs that the model sees at once
_MAX_RETRACES = 32  # for other shapes and dtypes, that a network holds
_SMALLEST_FLOAT, _LARGEST_FLOAT = map(float, (np.finfo("f").tiny, np.finfo("f").max))
_WORDS = jax.ShapeDtypeStruct((2,), np.uint32)  # a key, as plain data
DATASET_METRIC_USAGE = (
    "jreg.metrics.DatasetMetric(function) with function(outputs, targets, weights)"
)


class RecipeChangedError(ValueError):
    """A run needs its recipe traced again, but the recipe no longer computes what it did."""


class Network:
    """Frozen functions of `(floats, ...)` on `chunk` rows, and their forms for any number of rows.

    All are traced on construction, so a later change to the recipe does not reach them.

    Attributes:
        variables: the shapes of a member's variables.
        outputs, predictions: the shapes of a chunk's outputs, before and after the link.
        scores: the names of the loss and the metrics.
        linked_scores: those of them that can be had from predictions.
        dataset_scores: those of them that need all the rows at once.
        signs: for each score whose direction is known, the sign that makes lower better.
        bounds: for each metric that declares them, its lowest and highest value.
        link, unlinked: the recipe's link, to compare with known ones; whether it is the identity.
        layers: for training (True) and evaluation (False), the model's layers that have a mode.
    """

    def __init__(self, structure: Structure, schema: Schema) -> None:
        self.structure, self.schema, recipe = structure, schema, structure.example
        self.chunk = max(1, min(_MAX_CHUNK, _CHUNK_ELEMENTS // math.prod(schema.x_shape)))
        self.scores, self.linked_scores = tuple(recipe.scores), tuple(recipe.linked_scores)
        self.dataset_scores = tuple(
            name for name, score in recipe.scores.items() if isinstance(score, DatasetMetric)
        )
        self.signs, self.link = _get_signs(recipe), recipe.links[0]
        declared = {name: getattr(score, "bounds", None) for name, score in recipe.scores.items()}
        self.bounds = {name: ends for name, ends in declared.items() if ends}
        self.unlinked = self.link is losses.identity
        self.abstains = bool(getattr(recipe.model, "abstains", False))
        self._needs_model = any(isinstance(s, ModelMetric) for s in recipe.scores.values())
        self._first_traces: dict[Hashable, tracing.Frozen] = {}
        self._signatures: dict[Hashable, Hashable] = {}
        self._retrace = functools.lru_cache(_MAX_RETRACES)(self._retrace_uncached)
        self.initialize = self._freeze(_initialize, _WORDS, self._x(schema.x_dtype))
        self.variables: linen.Variables = self.initialize.results
        with modes.record_layers() as evaluation_layers:
            self.outputs = self.forward(schema.x_dtype).results
        with modes.record_layers() as training_layers:
            self.forward(schema.x_dtype, sampling=True)
            if linen.STATISTICS in self.variables:  # which sampling leaves as they are
                structure.freeze(_forward_training, *self.forward(schema.x_dtype).arguments[1:])
        self.layers = {False: evaluation_layers, True: training_layers}
        self._link = self._freeze(_link, self.outputs)
        self.predictions = self._link.results
        self.score(schema.y_dtype)
        self.score(schema.y_dtype, linked=bool(self.linked_scores))
        self.examine(schema.x_dtype, schema.y_dtype)
        for linked in (False, True):
            self.trace_dataset_scores(self.chunk, schema.y_dtype, linked)
        if not jnp.issubdtype(schema.x_dtype, jnp.floating):  # later inputs may have fractions
            with contextlib.suppress(Exception):  # unless the model needs integers
                self.forward(np.float32)

    def __getstate__(self) -> dict[str, Any]:
        """A jaxpr cannot be pickled, so a copy traces the recipe again when it is first used."""
        if "_pickled" in vars(self):
            return vars(self)
        recipe = self.structure.recipe, self.structure.fixed, self.structure.values
        return {"_pickled": (recipe, self.schema, self.digests)}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_pickled" not in vars(self):
            raise AttributeError(name)
        recipe, schema, digests = self._pickled
        traced = Network(Structure(*recipe), schema)
        if traced.digests != digests:
            raise RecipeChangedError(
                "this run was unpickled, but its recipe computes something else in this process: "
                "restore the globals and arrays that it reads"
            )
        self.__dict__ = vars(traced)
        return getattr(self, name)

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """What it computes, for every device: its "predictions", and its other "scores"."""
        traces = {key: frozen.portable_digest.hex for key, frozen in self._first_traces.items()}
        del traces[_initialize]
        predictions = traces.pop(_forward), traces.pop(_link)
        scores = list(traces.values()), self.scores, self.linked_scores, self.signs
        parts = {"predictions": predictions, "scores": scores}
        return {name: hashing.hash_value(part).hex for name, part in parts.items()}

    @property
    def traces(self) -> list[tracing.Frozen]:
        """Each of its functions, as it traced for the training data."""
        return list(self._first_traces.values())

    @property
    def needs_exact_batches(self) -> bool:
        """Whether the model has collections that padding rows would corrupt, such as counters.

        Batch statistics gain from padding, which is more of the member's training rows.
        """
        return bool(self.variables.keys() - {"params", linen.STATISTICS})

    @functools.cached_property
    def needs_exact_validation_rows(self) -> bool:
        """Whether a dataset metric ignores its weights, and so would count padding rows."""
        traces = self.trace_dataset_scores(self.chunk, self.schema.y_dtype, linked=False)
        return not all(frozen.used_arguments[-1] for frozen in traces.values())

    @functools.cached_property
    def size(self) -> int:
        """The elements of its variables, and of a chunk's outputs."""
        return sum(leaf.size for leaf in jax.tree.leaves((self.variables, self.outputs)))

    @property
    def predicts_targets(self) -> bool:
        """Whether it has a prediction for each target, or one for each class of each label."""
        shape, targets = self.predictions.shape[1:], self.schema.y_shape
        labels = shape[:-1] == targets and self.kind in ("classes", "scores")
        return labels or math.prod(shape) == math.prod(targets)

    @functools.cached_property
    def kind(self) -> Literal["classes", "scores", "attributes", "amounts"]:
        """What it predicts, as its link shows: the probabilities of classes, or scores for them;
        a probability for each attribute; or anything else."""
        levels = np.array([-40, 0, 40]).reshape(3, *[1] * (self.outputs.ndim - 1))
        outputs = np.broadcast_to(levels, (3, *self.outputs.shape[1:])).astype(self.outputs.dtype)
        linked = outputs
        if not self.unlinked:
            with jax.core.eval_context():  # it may first be asked for under `jit`
                linked = self.linker()(as_floats(self.structure.values), outputs)
        linked = linked.astype(float)
        width = linked.shape[-1] if linked.ndim > 1 else 1
        if width > 1 and (linked >= 0).all() and np.allclose(linked.sum(-1), 1, atol=0.02):
            return "classes"
        labels = "float" not in self.schema.y_dtype or "accuracy" in self.scores
        if width > 1 and labels and linked.shape[1:-1] == self.schema.y_shape:
            return "scores"
        return "attributes" if np.allclose(linked.T, [0, 0.5, 1], atol=1e-6) else "amounts"

    def get_sign(self, score: str) -> int:
        """The sign that makes a lower `score` better."""
        if score not in self.scores:
            raise ValueError(f"monitor must be one of {', '.join(self.scores)}, not {score!r}")
        return self.signs.get(score) or (-1 if metrics.higher_is_better(score, None) else 1)

    def forward(self, dtype: Any, sampling: bool = False) -> tracing.Frozen:
        """`(floats, variables, words, x)` to outputs."""
        function = _sample if sampling else _forward
        return self._freeze(function, self.variables, _WORDS, self._x(dtype))

    def trace_link(self) -> tracing.Frozen:
        """`(floats, outputs)` to predictions."""
        return self._link

    def score(self, dtype: Any, linked: bool = False) -> tracing.Frozen:
        """`(floats, outputs, y)` to [row, score], or the same from linked outputs."""
        if linked:
            return self._freeze(_score_linked, self.predictions, self._y(dtype))
        return self._freeze(_score, self.outputs, self._y(dtype))

    def examine(self, x_dtype: Any, y_dtype: Any) -> tracing.Frozen | None:
        """`(floats, variables, words, x, y)` to [row, score], if a metric needs the model."""
        if not self._needs_model:
            return None
        return self._freeze(_examine, self.variables, _WORDS, self._x(x_dtype), self._y(y_dtype))

    def trace_dataset_scores(
        self, row_count: int, dtype: Any, linked: bool
    ) -> dict[str, tracing.Frozen]:
        """`(floats, outputs, y, weights)` to a scalar, for each dataset metric on so many rows."""
        outputs = self.predictions if linked else self.outputs
        weights = jax.ShapeDtypeStruct((self.chunk,), np.float32)
        rows = tracing.shapes((outputs, self._y(dtype), weights), row_count)
        names = (n for n in self.dataset_scores if not linked or n in self.linked_scores)
        return {name: self._freeze(_DatasetScore(name, linked), *rows) for name in names}

    def apply(
        self, floats: Any, variables: linen.Variables, words: Any, x: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The outputs and predictions for any number of rows, in pure, differentiable JAX."""
        try:
            forward = self._freeze(_forward, variables, _WORDS, x)
        except RecipeChangedError:  # the chunks of the first trace serve, with some padding
            forward = self.forward(x.dtype)
        outputs = map_chunks(forward, (floats, variables, words), x)
        try:
            link = self._freeze(_link, outputs)
        except RecipeChangedError:
            link = self._link
        return outputs, map_chunks(link, (floats,), outputs)

    def check_inputs(self, name: str, x: Any) -> None:
        """Refuse inputs that the model would narrow, or use as an index out of range."""
        value_checks.check_values(self.forward(x.dtype), {name: x}, ("", "", "", name))

    def check_targets(self, name: str, y: Any) -> None:
        """Show the loss concrete targets, so that it can refuse them; then as `check_inputs`."""
        loss, outputs = self.structure.example.loss, tracing.shapes(self.outputs, len(y))
        key = self.score(y.dtype), dataset.digest(y)
        try:
            tracing.remember(key, lambda: jax.eval_shape(lambda given: loss(given, y), outputs))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        except TypeError:  # such as a loss that indexes the targets, which NumPy cannot trace
            pass
        value_checks.check_values(self.score(y.dtype), {name: y}, ("", "", name))

    def predictor(self, dtype: Any, sampling: bool, linked: bool, extend: Any = on_any_rows) -> Any:
        """`forward`, then the link if `linked`, as one of `chunking`'s functions `extend`s it."""
        forward, link = self.forward(dtype, sampling), self._link

        def predict(index: jax.Array, floats: Any, variables: Any, words: Any, x: Any) -> jax.Array:
            key = jax.random.fold_in(keys.wrap(words), index)
            outputs = forward(floats, variables, jax.random.key_data(key), x)
            return link(floats, outputs) if linked else outputs

        fixed = self.structure.floats, self.variables, _WORDS
        return tracing.remember(
            (forward, linked and link, extend), lambda: extend(predict, fixed, self._x(dtype))
        )

    def scorer(self, dtype: Any, linked: bool) -> Callable[..., np.ndarray]:
        """`score`, for any number of rows."""
        outputs = self.predictions if linked else self.outputs
        return self._extended(self.score(dtype, linked), outputs, self._y(dtype))

    def examiner(self, x_dtype: Any, y_dtype: Any) -> Callable[..., np.ndarray] | None:
        """`(floats, variables, x, y)` to what `examine` gives, for any number of rows."""
        if (examine := self.examine(x_dtype, y_dtype)) is None:
            return None

        def run(index: jax.Array, floats: Any, variables: Any, *rows: Any) -> jax.Array:
            return examine(floats, variables, jax.random.key_data(keys.key(index)), *rows)

        fixed, chunks = (
            (self.structure.floats, self.variables),
            (self._x(x_dtype), self._y(y_dtype)),
        )
        return tracing.remember((examine, on_any_rows), lambda: on_any_rows(run, fixed, *chunks))

    def linker(self) -> Callable[..., np.ndarray]:
        """`(floats, outputs)` to linked outputs, for any number of rows."""
        return self._extended(self._link, self.outputs)

    def _extended(self, frozen: tracing.Frozen, *chunks: Any) -> Callable[..., np.ndarray]:
        def run(index: jax.Array, *arguments: Any) -> jax.Array:
            return frozen(*arguments)

        fixed = (self.structure.floats,)
        return tracing.remember((frozen, on_any_rows), lambda: on_any_rows(run, fixed, *chunks))

    def _x(self, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.chunk, *self.schema.x_shape), jnp.dtype(dtype))

    def _y(self, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.chunk, *self.schema.y_shape), jnp.dtype(dtype))

    def _freeze(self, function: Callable[..., Any], *arguments: Any) -> tracing.Frozen:
        if function not in self._first_traces:
            self._first_traces[function] = self.structure.freeze(function, *arguments)
            self._signatures[function] = tracing.signature(arguments)
        first, signature = self._first_traces[function], tracing.signature(arguments)
        is_first = signature == self._signatures[function]
        return first if is_first else self._retrace(function, signature)

    def _retrace_uncached(self, function: Callable[..., Any], signature: Any) -> tracing.Frozen:
        if not self.structure.is_unchanged(function, self._first_traces[function]):
            raise RecipeChangedError(
                "these rows have a dtype or a count that needs the recipe to be traced again, but "
                "it has changed since the run was trained: restore the globals and arrays that it "
                "reads"
            )
        tree, leaves = signature
        arguments = tree.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in leaves)
        return self.structure.freeze(function, *arguments)


def as_floats(values: Mapping[str, float]) -> dict[str, np.float32]:
    """Hyperparameters in the type that they are traced with."""
    for name, value in values.items():
        if 0 < abs(value) < _SMALLEST_FLOAT or _LARGEST_FLOAT < abs(value) < math.inf:
            raise ValueError(
                f"{name} is {value}, outside the range of float32 that it is traced in"
            )
    return {name: np.float32(value) for name, value in values.items()}


def _get_signs(recipe: Recipe) -> dict[str, int]:
    signs = {"loss": 1}
    for name, score in list(recipe.scores.items())[1:]:
        with contextlib.suppress(ValueError):
            signs[name] = -1 if metrics.higher_is_better(name, score) else 1
    return signs


def _initialize(recipe: Recipe, words: jax.Array, x: jax.Array) -> linen.Variables:
    return linen.initialize(recipe.model, keys.wrap(words), x)


def _forward(recipe: Recipe, variables: Any, words: jax.Array, x: jax.Array) -> Any:
    return linen.apply(recipe.model, variables, keys.wrap(words), x, train=False)[0]


def _forward_training(recipe: Recipe, variables: Any, words: jax.Array, x: jax.Array) -> Any:
    return linen.apply(recipe.model, variables, keys.wrap(words), x, train=True)[0]


def _sample(recipe: Recipe, variables: Any, words: jax.Array, x: jax.Array) -> Any:
    return linen.sample(recipe.model, variables, keys.wrap(words), x)


def _link(recipe: Recipe, outputs: jax.Array) -> jax.Array:
    return recipe.links[0](outputs)


def _score(recipe: Recipe, outputs: jax.Array, y: jax.Array) -> jax.Array:
    return _columns(recipe.scores, outputs, y)


def _examine(recipe: Recipe, variables: Any, words: jax.Array, x: jax.Array, y: jax.Array) -> Any:
    apply = functools.partial(_forward, recipe, variables, words)

    def bound(score: Any) -> RowFunction:
        if not isinstance(score, ModelMetric):
            return score
        return lambda outputs, y: score.function(keys.wrap(words), apply, x, y)

    return _columns({name: bound(score) for name, score in recipe.scores.items()}, apply(x), y)


def _score_linked(recipe: Recipe, predictions: jax.Array, y: jax.Array) -> jax.Array:
    return _columns(recipe.linked_scores, predictions, y)


@dataclasses.dataclass(frozen=True)
class _DatasetScore:
    name: str
    linked: bool

    def __call__(self, recipe: Recipe, outputs: Any, y: jax.Array, weights: jax.Array) -> jax.Array:
        metric: Any = (recipe.linked_scores if self.linked else recipe.scores)[self.name]
        if (score := jnp.asarray(metric(outputs, y, weights), jnp.float32)).shape:
            raise ValueError(
                f"{self.name} is a DatasetMetric, so it must give a scalar, not shape {score.shape}"
            )
        return score


def _columns(scores: Mapping[str, RowFunction], outputs: jax.Array, y: jax.Array) -> jax.Array:
    """[row, score]. A dataset metric has no value per row, so its column is NaN."""
    nan = jnp.full(len(y), jnp.nan)
    columns = {
        name: nan if isinstance(score, DatasetMetric) else jnp.asarray(score(outputs, y))
        for name, score in scores.items()
    }
    for name, column in columns.items():
        if column.shape != (len(y),):
            remedy = f": for a score of all rows, use {DATASET_METRIC_USAGE}" * (name != "loss")
            raise ValueError(
                f"{name} must give one value per row, but gives shape {column.shape} "
                f"for {len(y)} rows{remedy}"
            )
    return jnp.stack([column.astype(jnp.float32) for column in columns.values()], axis=1)
