"""Trained members that predict as one."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreg import checks
from jreg.ensembles import combining, diagnosis, logits, measures, parts
from jreg.ensembles.diagnosis import Block, Diagnosis
from jreg.ensembles.parts import Part
from jreg.training.chunking import map_chunks
from jreg.training.linen import Variables
from jreg.training.prediction import Trained

BLOCK_ELEMENTS = 1 << 25  # predictions that a diagnosis holds at once


@dataclasses.dataclass(frozen=True, eq=False)
class Ensemble:
    """Members, and how they are combined. `Run.ensemble`, `Ensemble.join` and `boost` make one.

    Attributes:
        members: their numbers in their runs, once for each snapshot.
        weights: one for each, or None if they count equally.
        combine: "mean" of the linked outputs, majority "vote", or "sum".
    """

    members: tuple[int, ...]
    parts: tuple[Part, ...] = dataclasses.field(repr=False)
    weights: tuple[float, ...] | None = None
    combine: str = "mean"

    def __post_init__(self) -> None:
        checks.choice("combine", self.combine, ("mean", "vote", "sum"))
        if self.weights is not None:
            object.__setattr__(self, "weights", checked_weights(self.weights, len(self)))
        parts.check(self.parts, self.combine == "vote")

    def __len__(self) -> int:
        return len(self.members)

    @classmethod
    def join(cls, *ensembles: Ensemble, weights: Any = None, combine: str = "mean") -> Ensemble:
        """One ensemble of the members of several, whatever their runs and architectures.

        Each of the `ensembles` has its entry of `weights` to share out. By default they are equal.
        """
        if not ensembles or not all(isinstance(e, cls) and e.combine != "sum" for e in ensembles):
            raise ValueError("join takes ensembles that average or vote: join(a.ensemble(), ...)")
        given = [1] * len(ensembles) if weights is None else weights
        shares = zip(checked_weights(given, len(ensembles)), ensembles, strict=True)
        return cls(
            tuple(member for ensemble in ensembles for member in ensemble.members),
            tuple(part for ensemble in ensembles for part in ensemble.parts),
            tuple(np.concatenate([weight * e._shares for weight, e in shares])),
            combine,
        )

    def predictions(self, x: Any) -> Iterator[np.ndarray]:
        """Each member's linked outputs [row, output], in turn."""
        return map(self._decode, parts.predictions(self.parts, x))

    def predict(self, x: Any) -> np.ndarray:
        """The combined linked outputs: [row, output]. For a vote, each class's share of it."""
        return self._decode(self._combined(parts.predictions(self.parts, x)).astype(self._dtype))

    def std(self, x: Any) -> np.ndarray:
        """The standard deviation over members, √(Σ w (p - mean)² / Σ w): [row, output].

        This is how much the members disagree. It is not a prediction interval.
        """
        self._check_peers("std")
        mean, squares, seen = np.zeros(1), np.zeros(1), 0.0
        for prediction, share in zip(self.predictions(x), self._shares, strict=True):
            if share:  # West's update
                seen, gap = seen + share, prediction - mean
                mean = mean + gap * (share / seen)
                squares = squares + share * gap * (prediction - mean)
        return np.sqrt(np.maximum(squares, 0)).astype(self._dtype)

    def entropy(self, x: Any) -> measures.Entropy:
        """The predictive entropy [row], split into noise and disagreement; per attribute if any."""
        kinds = {part.trained.network.kind for part in self.parts}
        if not kinds <= {"classes", "attributes"}:
            raise ValueError(f"entropy needs probabilities, but members predict {max(kinds)}")
        each = self.predictions(x)
        return measures.entropy(_yes_and_no(each) if self._by_attribute else each, self.weights)

    @property
    def variables(self) -> list[Variables]:
        """A copy of each member's Flax variables, for `apply`."""
        return [jax.tree.map(jnp.array, part.trained.variables) for part in self.parts]

    def apply(self, variables: Sequence[Variables], x: Any) -> jax.Array:
        """`predict` as a pure function, for `jit`, `vmap` and derivatives in either argument."""
        return self._decode(self._combined(parts.traced(self.parts, variables, x)))

    def __call__(self, x: Any) -> jax.Array:
        """`apply`, with the trained variables."""
        return self.apply([part.trained.variables for part in self.parts], x)

    def logits(self, x: Any, key: Any = None) -> jax.Array:
        """What attacks work on: [row, class], whose largest is that of `predict`.

        For a mean of probabilities this is its log, computed so that none rounds to 0. For anything
        else it is the prediction. The `key` is for models that are random in use.
        """
        if not self.classifies or self.combine == "sum":
            return self(x)
        each, shares = logits.of_members(self.parts, x, key), self._shares[:, None, None]
        scores = [part.trained.network.kind == "scores" for part in self.parts]
        if len(self) == 1:
            return each[0]
        if self.combine == "vote":
            linked = jnp.where(np.reshape(scores, shares.shape), each, jnp.exp(each))
            return combining.vote(linked, self.weights)
        return (each * shares).sum(0) if scores[0] else jax.nn.logsumexp(each, 0, shares)

    @property
    def surrogate(self) -> Any:
        """The members' mean logits as a function, if their gradients may beat those of `logits`."""
        if len(self) == 1 or not self.classifies or self.combine == "sum":
            return None
        shares = self._shares[:, None, None]
        return lambda x, key=None: (logits.of_members(self.parts, x, key) * shares).sum(0)

    @property
    def classifies(self) -> bool:
        """Whether it gives each row one class."""
        return logits.classifies(self.parts[0])

    @property
    def abstains(self) -> bool:
        """Whether its models say, by their own `abstains`, that the last output is no class."""
        return all(part.trained.network.abstains for part in self.parts)

    def prepared(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Raw inputs with their columns in training's order, and labels as the outputs' numbers."""
        encoding = self.parts[0].encoding
        numbered = encoding.classes is None or (
            checks.is_traced(y) and encoding.classes == list(range(len(encoding.classes)))
        )
        return encoding.columns(x), y if numbered else encoding.targets(y)

    def score(self, x: Any, y: Any, weights: Any = None) -> dict[str, float]:
        """The first member's loss and metrics, of the combined predictions, on weighted rows."""
        y, weights = self.parts[0].encode_targets(x, y, weights)
        combined = self._combined(parts.predictions(self.parts, x))
        return self.parts[0].trained.score(combined, y, True, weights)

    def select(
        self, x: Any, y: Any, weights: Any = None, *, metric: str = "loss", steps: int = 32
    ) -> Ensemble:
        """The weighted mean of those members that `greedy` picks, on rows that none trained on."""
        self._check_peers("select")
        parts.check(self.parts, voting=False)
        y, weights = self.parts[0].encode_targets(x, y, weights)
        predictions, judge = list(parts.predictions(self.parts, x)), self.parts[0].trained
        return self.weighted(selection(predictions, judge, y, weights, metric, steps))

    def weighted(self, weights: Any) -> Ensemble:
        """The mean of the members under these weights, without those of weight 0."""
        if hasattr(weights, "keys"):
            weights = checks.order_by_label("weights", weights, self.members)
        kept = [(i, w) for i, w in enumerate(checked_weights(weights, len(self))) if w]
        chosen = [(self.members[i], self.parts[i], weight) for i, weight in kept]
        return Ensemble(*zip(*chosen, strict=True))  # type: ignore[arg-type]

    def diagnose(self, x: Any, y: Any, weights: Any = None) -> Diagnosis:
        """Its scores against its size, its members' error correlation, and its calibration.

        The sub-ensembles give their members equal weights.
        """
        self._check_peers("diagnose")
        judge, (y, weights) = self.parts[0].trained, self.parts[0].encode_targets(x, y, weights)
        inputs = x.iloc if hasattr(x, "iloc") else np.asarray(self.parts[0].encoding.columns(x))

        def block(rows: np.ndarray) -> Block:
            each = np.stack(list(parts.predictions(self.parts, inputs[rows])))
            return Block(each, self._combined(each), y[rows], weights[rows])

        blocks = map(block, in_blocks(np.flatnonzero(weights), len(self), judge))
        return diagnosis.diagnose(blocks, judge, lambda each: self._combined(each, equally=True))

    @property
    def _shares(self) -> np.ndarray:
        weights = np.array(self.weights or [1] * len(self))
        return weights / weights.sum()

    @property
    def _dtype(self) -> np.dtype:
        return jnp.promote_types(self.parts[0].trained.network.predictions.dtype, np.float32)

    @property
    def _by_attribute(self) -> bool:
        return self.parts[0].trained.network.kind == "attributes"

    def _decode(self, predictions: Any) -> Any:
        return self.parts[0].encoding.decode(predictions)

    def _combined(self, predictions: Iterable[Any], equally: bool = False) -> Any:
        weights = None if equally else self.weights
        if self.combine != "vote":
            return (combining.mean if self.combine == "mean" else combining.total)(
                predictions, weights
            )
        if self._by_attribute:
            return combining.vote(_yes_and_no(predictions), weights)[..., 0]
        return combining.vote(predictions, weights)

    def _check_peers(self, method: str) -> None:
        if self.combine == "sum":
            raise ValueError(f"{method} needs members that each predict the targets, not a sum")


def selection(
    predictions: Sequence[np.ndarray], judge: Trained, y: Any, weight: Any, metric: str, steps: int
) -> np.ndarray:
    """`greedy`'s weights for some candidates, under one of `judge`'s scores."""
    network = judge.network
    checks.choice("metric", metric, network.linked_scores)
    sign, column = network.get_sign(metric), network.linked_scores.index(metric)
    dataset_metric = network.trace_dataset_scores(len(y), y.dtype, linked=True).get(metric)
    row_scores = network.score(y.dtype, linked=True)

    @jax.jit
    def choose(predictions: jax.Array, y: jax.Array, weight: Any) -> jax.Array:
        def loss(mean: jax.Array) -> jax.Array:
            mean = mean.astype(network.predictions.dtype)
            if dataset_metric:
                return sign * dataset_metric(judge.floats, mean, y, weight)
            scores = map_chunks(row_scores, (judge.floats,), mean, y)[:, column]
            return sign * jnp.average(jnp.where(weight > 0, scores, 0), weights=weight)

        return combining.greedy(predictions, loss, steps)

    return np.asarray(choose(np.stack(predictions, dtype=np.float32), y, weight))


def in_blocks(rows: np.ndarray, members: int, like: Trained) -> list[np.ndarray]:
    """`rows` in pieces, for each of which all members' predictions fit in memory."""
    elements = members * len(rows) * math.prod(like.network.predictions.shape[1:])
    return np.array_split(rows, min(len(rows), math.ceil(elements / BLOCK_ELEMENTS)))


def checked_weights(weights: Any, count: int) -> tuple[float, ...]:
    array = np.asarray(weights, float)
    if array.shape != (count,) or not ((array >= 0) & (array < np.inf)).all() or not array.any():
        raise ValueError(f"weights must be {count} finite numbers: none negative, not all 0")
    return tuple(array.tolist())


def _yes_and_no(predictions: Iterable[Any]) -> Iterable[Any]:
    """Each attribute as two classes."""
    if isinstance(predictions, jax.Array):
        return jnp.stack([predictions, 1 - predictions], axis=-1)
    return (np.stack([p, 1 - p], axis=-1) for p in predictions)
