"""The model under attack, and what an attack wants of its outputs."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jreg import checks
from jreg.numerics import widened

LOSSES = ("cross_entropy", "margin")
Logits = Callable[[jax.Array, Any], jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """All that an attack may know of a model. `Subject.of` makes one from a function.

    Attributes:
        logits: `(x, key)` to [row, class].
        surrogate: a likeness of `logits` whose gradients are more use, if there is one.
        prepared: `(x, y)` as users hold them to arrays, with labels as the outputs' numbers.
        classifies: whether the outputs are logits. If not, an attack needs a function as its loss.
        abstains: whether the last output means "no answer".
        random: whether the key may matter.
    """

    logits: Logits
    surrogate: Logits | None = None
    prepared: Callable[[Any, Any], tuple[Any, Any]] | None = None
    classifies: bool = True
    abstains: bool = False
    random: bool = False

    def __call__(self, x: Any, key: Any = None) -> jax.Array:
        return self.logits(widened(x), key)

    @classmethod
    def of(cls, apply: Any) -> Subject:
        """From a function of a batch, or from an object with a method `logits`, as an ensemble has.

        Such an object may have the other attributes too. Whatever names a `key` is given one.
        """
        if isinstance(apply, Subject):
            return apply
        logits = getattr(apply, "logits", apply)
        if not callable(logits):
            raise ValueError(
                f"apply must be a function of a batch, or an ensemble, not {type(apply).__name__}"
            )
        names = ("prepared", "classifies", "abstains")
        known = {name: getattr(apply, name) for name in names if hasattr(apply, name)}
        surrogate = getattr(apply, "surrogate", None)
        random = "key" in inspect.signature(logits).parameters
        return cls(_keyed(logits), surrogate and _keyed(surrogate), random=random, **known)

    def wrapped(self, wrap: Callable[[Logits], Logits]) -> dict[str, Any]:
        """Its fields, with `wrap` around its functions of x."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Subject)}
        wrapped = {name: wrap(fields[name]) for name in ("logits", "surrogate") if fields[name]}
        return fields | wrapped


class Aim(NamedTuple):
    """What is wanted of each row."""

    y: Any
    rival: Any  # the one wrong class to raise, or -1 for any
    index: Any  # the row's number, from which its random draws derive


class Verdict(NamedTuple):
    value: jax.Array  # [row]: the loss
    fooled: jax.Array
    gradient: Any  # [row, feature], or None
    outputs: jax.Array


@dataclasses.dataclass(frozen=True)
class Goal:
    """An attack's loss, and what counts as success."""

    loss: Any = "cross_entropy"
    targeted: bool = False
    abstains: bool = False
    samples: int = 8

    def __post_init__(self) -> None:
        if not callable(self.loss):
            checks.choice("loss", self.loss, LOSSES)
        checks.count("samples", self.samples)

    def judge(self, subject: Subject, gradient: bool, x: jax.Array, aim: Aim, key: Any) -> Verdict:
        """The loss at x, as a mean over draws, and whether the mean prediction is fooled."""

        def draws(logits: Logits, x: jax.Array) -> jax.Array:
            if key is None or not subject.random:
                return logits(x, key)[None]
            return jax.vmap(lambda key: logits(x, key))(jax.random.split(key, self.samples))

        guide, slope = gradient and subject.surrogate, None
        if gradient:
            guiding, pull = jax.vjp(functools.partial(draws, guide or subject.logits), x)
        outputs = guiding if gradient and not guide else draws(subject.logits, x)
        # A user's loss may read what has changed since it was last traced.
        assess = Goal._assess if callable(self.loss) else _assess
        verdict = assess(self, outputs, guiding if gradient else outputs, aim)
        if gradient:
            slope = pull(verdict.gradient)[0].reshape(len(x), -1)
        return verdict._replace(value=verdict.value.astype(x.dtype), gradient=slope)

    def _assess(self, outputs: jax.Array, guiding: jax.Array, aim: Aim) -> Verdict:
        """The verdict on outputs [draw, row, ...], with the gradient in the `guiding` ones."""

        def total(draws: jax.Array) -> tuple[jax.Array, jax.Array]:
            values = jax.vmap(lambda one: self._value(one, aim))(draws).mean(0)
            return values.sum(), values

        slope, values = jax.grad(total, has_aux=True)(guiding)
        mean = outputs[0]
        if len(outputs) > 1 and not callable(self.loss):
            each = jax.vmap(lambda one: by_class(one, len(aim.y)))(outputs)
            mean = jax.nn.logsumexp(jax.nn.log_softmax(each), 0)
        return Verdict(values, self._fooled(mean, aim.y), slope, mean)

    def _value(self, outputs: jax.Array, aim: Aim) -> jax.Array:
        """For the cross-entropy, the log-odds v of being fooled. The loss itself is log(1 + eᵛ),
        whose gradient points the same way, but rounds to 0 if the logits are large."""
        if callable(self.loss):
            values = self.loss(outputs, aim.y)
            if jnp.shape(values) != aim.rival.shape:
                raise ValueError(f"loss must give a value per row, not shape {jnp.shape(values)}")
            return -values if self.targeted else values
        logits = by_class(outputs, len(aim.y))
        classes = jnp.arange(logits.shape[1])[None]
        given, rival = classes == aim.y[:, None], aim.rival[:, None]
        if self.targeted:
            wanted, shunned = given, ~given
        else:
            shunned = given | (self.abstains & (classes == classes.size - 1))
            wanted = jnp.where(rival < 0, ~shunned, classes == rival)
        top: Any = jnp.max if self.loss == "margin" else jax.nn.logsumexp
        logits = jnp.maximum(logits, -1e30)
        return top(jnp.where(wanted, logits, -jnp.inf), 1) - top(
            jnp.where(shunned, logits, -jnp.inf), 1
        )

    def _fooled(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        if callable(self.loss):
            return jnp.zeros(len(y), bool)
        logits = by_class(outputs, len(y))
        winner, broken = logits.argmax(1), jnp.isnan(logits).any(1)
        if self.targeted:
            return (winner == y) & ~broken
        return (winner != y) & ~(self.abstains & (winner == logits.shape[1] - 1)) | broken


_assess = jax.jit(Goal._assess, static_argnums=0)


def _keyed(function: Any) -> Logits:
    parameters = inspect.signature(function).parameters
    wanted = parameters.get("key")

    def logits(x: jax.Array, key: Any) -> jax.Array:
        if wanted and key is not None:
            first = next(iter(parameters)) == "key"
            return _as_columns(function(key, x) if first else function(x, key=key))
        if wanted and wanted.default is wanted.empty:
            raise ValueError("apply takes a key, so the attack needs one too: pass key=")
        return _as_columns(function(x))

    return logits


def _as_columns(outputs: Any) -> jax.Array:
    outputs = widened(outputs)
    return outputs[:, None] if outputs.ndim == 1 else outputs


def by_class(outputs: jax.Array, rows: int) -> jax.Array:
    """Logits [row, class]. A lone output is the log-odds of class 1."""
    if outputs.ndim != 2 or len(outputs) != rows:
        raise ValueError(f"for {rows} rows, apply must give logits [row, class]: {outputs.shape}")
    return jnp.pad(outputs, ((0, 0), (1, 0))) if outputs.shape[1] == 1 else outputs
