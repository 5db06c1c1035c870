"""Running a method on users' rows: in blocks on every core, or inside the caller's program."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jreg import blocks, checks, keys, parallel
from jreg.attacks import inputs
from jreg.attacks.ball import Ball
from jreg.attacks.subject import Aim, Goal, Subject, Verdict
from jreg.closures import Closure

_BLOCK_ELEMENTS, _FEWEST_ROWS, _MOST_ROWS = 60_000, 8, 256


class Arena(NamedTuple):
    """What a method works with, for one block of rows."""

    model: Closure
    ball: Ball
    aim: Aim
    key: jax.Array

    def judge(self, points: jax.Array, *turn: Any) -> Verdict:
        """The verdict on `points` [row, feature]. A random model draws anew for each `turn`."""
        return self.model(points, self.aim, jax.random.key_data(self._key(0, *turn)))

    def keys(self, *turn: Any) -> jax.Array:
        """A key for each row, which doesn't depend on its block."""
        return jax.vmap(functools.partial(jax.random.fold_in, self._key(1, *turn)))(self.aim.index)

    def _key(self, *path: Any) -> jax.Array:
        return functools.reduce(jax.random.fold_in, path, self.key)


class Best(NamedTuple):
    """Each row's best point so far. One that fools the model beats any that doesn't."""

    point: jax.Array
    value: jax.Array
    fooled: jax.Array

    @classmethod
    def none(cls, ball: Ball) -> Best:
        value = jnp.full_like(ball.center[:, 0], -jnp.inf)
        return cls(ball.center, value, jnp.zeros(len(value), bool))

    def updated(self, point: jax.Array, verdict: Verdict) -> Best:
        better = jnp.where(
            verdict.fooled == self.fooled, verdict.value > self.value, verdict.fooled
        )
        return blocks.where(better, Best(point, verdict.value, verdict.fooled), self)


class Method(NamedTuple):
    """`solve(arena, *options, **settings)`. Options are static, and settings are not."""

    solve: Callable[..., Any]
    options: tuple[Any, ...] = ()
    gradient: bool = True


class Attacker:
    """A model and rows, checked, on which methods can be run.

    Attributes:
        subject, goal, threat, y: the arguments.
    """

    def __init__(
        self,
        apply: Any,
        x: Any,
        y: Any,
        epsilon: Any,
        bounds: Any,
        *,
        norm: Any = "inf",
        **goal: Any,
    ) -> None:
        self.subject = Subject.of(apply)
        x, y = self.subject.prepared(x, y) if self.subject.prepared else (x, y)
        self.threat = inputs.threat(x, epsilon, bounds, norm)
        self.goal = Goal(**{"abstains": self.subject.abstains} | goal)
        if not (self.subject.classifies or callable(self.goal.loss)):
            raise ValueError("this model does not give each row one class: pass a loss to raise")
        y = inputs.targets(y, len(self.threat.x))
        self.y = y if callable(self.goal.loss) else inputs.labels(y)
        self._models: dict[Any, Closure] = {}

    def without_surrogate(self) -> Attacker:
        if self.subject.surrogate is None:
            return self
        other = object.__new__(Attacker)
        exact = dataclasses.replace(self.subject, surrogate=None)
        vars(other).update(vars(self), subject=exact, _models={})
        return other

    def examples(self, method: Method, key: Any, **settings: Any) -> jax.Array:
        """The points that a method finds for all the rows, in the shape of x."""
        return jax.device_put(self.run(method, key, **settings).reshape(self.threat.shape))

    def run(
        self,
        method: Method,
        key: Any,
        rows: Any = None,
        *,
        radius: Any = None,
        rival: Any = None,
        **settings: Any,
    ) -> Any:
        """What a method gives for all the rows, or for some `rows` in blocks of a fixed size.

        Settings that are arrays have an entry for each of those rows, as `radius` and `rival` do.
        """
        x, _, every_radius, bounds, norm = self.threat
        some = slice(None) if rows is None else rows
        index = np.arange(len(x), dtype=np.int32)[some]
        aim = Aim(self.y[some], np.full_like(index, -1) if rival is None else rival, index)
        each = {name: value for name, value in settings.items() if np.ndim(value)}
        shared = {name: value for name, value in settings.items() if name not in each}
        batch = x[some], every_radius[some] if radius is None else radius, aim, each
        traced, size = blocks.tracing(key, bounds, batch, shared), self._block_size(rows is None)
        keyed, key = key is not None, _words(keys.key(0) if key is None else key)
        if traced or blocks.tracing(model := self._model(method.gradient, keyed, size)):
            model = self._model(method.gradient, keyed, len(index))
            model, bounds, batch = jax.tree.map(_constant, (model, bounds, batch))
            return _solve((method, norm), model, bounds, batch, key, shared)
        model, bounds = jax.device_put((model, bounds))
        return blocks.mapped(
            lambda block: _compiled((method, norm), model, bounds, block, key, shared), batch, size
        )

    def _block_size(self, fitted: bool) -> int:
        """Rows that stay in cache through an attack. If `fitted`, blocks share them evenly."""
        count, features = self.threat.x.shape
        budget, most = (_BLOCK_ELEMENTS, _MOST_ROWS) if parallel.on_cpu() else (2**22, 2**14)
        size = min(max(1 << (budget // features).bit_length(), _FEWEST_ROWS), most)
        if not fitted:
            return min(max(size // 2, _FEWEST_ROWS), count)
        workers = parallel.cores() if parallel.on_cpu() and count > size // 2 else 1
        return math.ceil(count / (workers * math.ceil(count / (workers * size))))

    def _model(self, gradient: bool, keyed: bool, size: int) -> Closure:
        """`(points, aim, words)` to a verdict, for blocks of this size."""

        def judge(points: jax.Array, aim: Aim, words: jax.Array) -> Verdict:
            x, key = points.reshape(size, *self.threat.shape[1:]), keys.wrap(words)
            return self.goal.judge(self.subject, gradient, x, aim, key if keyed else None)

        if (kind := (gradient, keyed, size)) not in self._models:
            numbers = np.zeros(1, np.int32)
            block = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype),
                (self.threat.x, Aim(self.y, numbers, numbers)),
            )
            self._models[kind] = model = Closure.trace(judge, *block, np.zeros(2, np.uint32))
            if not callable(self.goal.loss):
                outputs = model.code.results.outputs.shape[1]
                checks.labels(self.y, max(outputs - self.goal.abstains, 2))
        return self._models[kind]


def _solve(
    static: tuple[Method, str], model: Closure, bounds: Any, block: Any, key: Any, shared: Any
) -> Any:
    (method, norm), (x, radius, aim, each) = static, block
    arena = Arena(model, Ball.around(x, radius, bounds, norm), aim, keys.wrap(key))
    return method.solve(arena, *method.options, **each, **shared)


_compiled = blocks.Compiled(_solve)


@jax.jit
def _words(key: jax.Array) -> jax.Array:
    return jax.random.key_data(keys.fast(key))


def _constant(leaf: Any) -> jax.Array:
    leaf = jnp.asarray(leaf)
    return jax.lax.stop_gradient(leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf
