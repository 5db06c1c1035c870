"""What describes one model, and what its methods are given."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import optax

from jreg import averages, checks, losses, metrics
from jreg.metrics import RowFunction
from jreg.probes import Probe


class Batch(NamedTuple):
    """Rows of data. Rows that pad an epoch's last batch have weight 0."""

    x: Any  # [row, ...]; these are JAX arrays in a step, and NumPy's on the host
    y: Any
    weight: Any
    extras: Any  # per-row arrays, as given to `fit`


class Context(NamedTuple):
    """What a penalty may depend on."""

    params: Any
    initial_params: Any
    batch: Batch  # after the transforms
    outputs: jax.Array
    activations: Any  # what the model sowed in `intermediates`
    apply: Callable[..., jax.Array]  # x to outputs; `train=True` repeats this step's dropout
    loss: RowFunction  # the recipe's loss function
    key: jax.Array
    progress: jax.Array  # the share of all steps taken so far, in [0, 1)


type Transform = Callable[[jax.Array, Callable[..., jax.Array], Batch], Batch]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Recipe:
    """One model and how it trains. The objective is the weighted mean loss plus the penalties.

    Attributes:
        model: a Linen module. Its mode is set through a flag such as `train` or `deterministic`.
        loss: `loss(outputs, targets)` gives a value per row.
        optimizer: an Optax transformation. It is offered `value`, `grad` and `value_fn`.
        penalties: each `penalty(context)` gives a scalar.
        transforms: each `transform(key, apply, batch)` gives a batch; no gradient flows through.
        metrics: names to `metric(outputs, targets)`, a value per row, or to a `DatasetMetric`.
            Default: the loss's own.
        average: a running mean of the parameters, which then validates and predicts: one of
            `jreg.averages`, or the decay of an exponential one.
        link: outputs to predictions. Default: the loss's own, or else the identity.
        probes: each `probe(before, after)` gives named scalars from the parameters around a step.
        precision: with "bfloat16", a training step gives the model its parameters and inputs in
            that type. They are kept and updated, validated and deployed, as they were.
        check_modes: refuse a model that is random or uses batch statistics in evaluation, or has a
            dropout layer that is off in training. Pass False if that is intended.
    """

    model: nn.Module
    loss: RowFunction
    optimizer: optax.GradientTransformation
    penalties: Sequence[Callable[[Context], jax.Array]] = ()
    transforms: Sequence[Transform] = ()
    metrics: Mapping[str, RowFunction] | None = None
    average: float | jax.Array | averages.Average | None = None
    link: Callable[[jax.Array], jax.Array] | None = None
    probes: Sequence[Probe] = ()
    precision: str = "float32"
    check_modes: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise ValueError(f"model must be an instance of a Linen module, not {self.model!r}")
        checks.choice("precision", self.precision, ("float32", "bfloat16"))
        if not callable(self.loss):
            raise ValueError(f"loss must be a function of outputs and targets, not {self.loss!r}")
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise ValueError("optimizer must be an Optax transformation, such as optim.adam(1e-3)")
        for name in ("penalties", "transforms", "probes"):
            methods = getattr(self, name)
            if not isinstance(methods, Sequence) or not all(map(callable, methods)):
                raise ValueError(f"{name} must be a list of functions")
        if not isinstance(self.metrics, Mapping | None) or "loss" in (self.metrics or ()):
            raise ValueError("metrics must map names other than 'loss' to functions")
        if self.average is not None and not callable(self.average):
            checks.fraction("average", self.average)

    @property
    def scores(self) -> dict[str, RowFunction]:
        """Everything that is reported, by name: the loss, then the metrics."""
        named = getattr(self.loss, "metrics", {}) if self.metrics is None else self.metrics
        return {"loss": self.loss, **named}

    @property
    def penalty_names(self) -> list[str]:
        """Each penalty's function name, or its index if it has none or an earlier one has that."""
        names: list[str] = []
        for index, penalty in enumerate(self.penalties):
            name = getattr(penalty, "__name__", "")
            names.append(name if name.isidentifier() and name not in names else str(index))
        return names

    @property
    def linked_scores(self) -> dict[str, RowFunction]:
        """Those of `scores` that an ensemble has, as functions of its predictions."""
        return metrics.of_predictions(self.scores, *self.links)

    @property
    def links(self) -> tuple[Callable[..., jax.Array], Callable[..., jax.Array] | None]:
        """The link in force, and its inverse if that is known."""
        own = getattr(self.loss, "link", losses.identity)
        link = self.link or own
        if link is losses.identity:
            return link, link
        return link, getattr(self.loss, "inverse_link", None) if link is own else None


type RecipeFunction = Callable[[Mapping[str, Any]], Recipe]
