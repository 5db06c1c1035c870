"""A generator that maps attacked rows back to clean ones, trained against a discriminator."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from jreg import attacks, checks, keys, models, optim, parallel, schedules
from jreg.attacks.running import Attacker
from jreg.attacks.subject import Logits, Subject
from jreg.closures import Closure
from jreg.numerics import widened
from jreg.training import linen


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Purified(Subject):
    """A classifier of purified rows.

    Attributes:
        purify: raw rows [row, ...] to purified ones, within the bounds.
        params: the generator's.
        history: a row per epoch, with the mean of each term of the game.
    """

    purify: Callable[[Any], jax.Array]
    params: Any
    history: pd.DataFrame


class _Players(NamedTuple):
    generator: Any
    discriminator: Any


def purifier(
    key: Any,
    classifier: Any,
    x: Any,
    y: Any,
    epsilon: float,
    *,
    bounds: Any,
    generator: nn.Module | None = None,
    discriminator: nn.Module | None = None,
    realism: float = 1e-3,
    epochs: int = 20,
    batch_size: int = 64,
    lr: float = 2e-3,
    **options: Any,
) -> Purified:
    """The `classifier`, behind a generator G that learns to restore x from x or its `pgd` example.

    With rows u scaled from the bounds to [-1, 1], G(u) = tanh(2 u + generator(u)). It lowers
    mean (G(u) - clean)² - realism · log D(G(u)), while the discriminator D learns to tell clean
    rows from G's. The default networks are MLPs; others give an output for each element of a row,
    and one logit. `options` are the attack's. Source: Shen et al. 2017, APE-GAN.
    """
    checks.non_negative("realism", realism)
    checks.count("epochs", epochs)
    checks.count("batch_size", batch_size)
    attacker = Attacker(classifier, x, y, epsilon, bounds)
    clean, shape = attacker.threat.x.reshape(attacker.threat.shape), attacker.threat.shape[1:]
    low, high = (bound.reshape(1, *shape) for bound in attacker.threat.bounds)
    if not np.isfinite(high - low).all():
        raise ValueError("a purifier needs finite bounds, which are the range of its outputs")
    middle, half = (high + low) / 2, np.where(high > low, (high - low) / 2, 1)
    attacking, key = jax.random.split(key)
    options = {"steps": 10} | options
    attacked = attacks.pgd(attacking, classifier, x, y, epsilon, bounds=bounds, **options)
    networks = _Players(
        generator or models.MLP(hidden=(512,), outputs=math.prod(shape)),
        discriminator or models.MLP(hidden=(128,), outputs=1, activation=nn.leaky_relu),
    )
    pairs = jnp.stack([(rows - middle) / half for rows in (clean, attacked)])
    params, history = _play(keys.fast(key), networks, pairs, realism, epochs, batch_size, lr)

    def purify(x: Any) -> jax.Array:
        restored = _generate(networks.generator, params, (widened(x) - middle) / half)
        return jnp.clip(middle + half * restored, low, high)

    def guarded(logits: Logits) -> Logits:
        return lambda x, key: logits(purify(x), key)

    fields = attacker.subject.wrapped(guarded)
    return Purified(**fields, purify=purify, params=params, history=history)


def _generate(generator: nn.Module, params: Any, rows: jax.Array) -> jax.Array:
    change = linen.apply(generator, {"params": params}, None, rows, train=False)[0]
    return jnp.tanh(2 * rows + change.reshape(rows.shape))


def _terms(networks: _Players, params: _Players, clean: jax.Array, given: jax.Array) -> jax.Array:
    """The squared error, the generator's loss and the discriminator's. Each moves one player."""

    def odds(weights: Any, rows: jax.Array) -> jax.Array:
        return linen.apply(networks.discriminator, {"params": weights}, None, rows, train=False)[0]

    restored, fixed = _generate(networks.generator, params.generator, given), jax.lax.stop_gradient
    judge = functools.partial(odds, params.discriminator)
    unconvincing = nn.softplus(-odds(fixed(params.discriminator), restored))
    mistaken = nn.softplus(-judge(clean)) + nn.softplus(judge(fixed(restored)))
    return jnp.stack([((restored - clean) ** 2).mean(), unconvincing.mean(), mistaken.mean()])


def _play(
    key: Any,
    networks: _Players,
    pairs: jax.Array,
    realism: float,
    epochs: int,
    size: int,
    lr: float,
) -> tuple[Any, pd.DataFrame]:
    """The generator's parameters and the history. `pairs` are [clean or attacked, row, ...]."""
    steps = math.ceil(pairs.shape[1] / size)
    optimizer = optim.adam(schedules.cosine(lr, epochs * steps))
    *starts, key = jax.random.split(key, 3)
    start = jax.jit(linen.initialize, static_argnums=0)
    params = _Players(
        *(start(n, k, pairs[0, :1])["params"] for n, k in zip(networks, starts, strict=True))
    )

    def update(state: Any, clean: jax.Array, given: jax.Array) -> tuple[Any, jax.Array]:
        def total(params: _Players) -> tuple[jax.Array, jax.Array]:
            terms = _terms(networks, params, clean, given)
            return terms @ jnp.array([1, realism, 1]), terms

        slope, terms = jax.grad(total, has_aux=True)(state[0])
        changes, moments = optimizer.update(slope, state[1], state[0])
        return (optax.apply_updates(state[0], changes), moments), terms

    state, batch = (
        (params, optimizer.init(params)),
        jnp.zeros((size, *pairs.shape[2:]), pairs.dtype),
    )
    step, history = Closure.trace(update, state, batch, batch), []

    @functools.partial(jax.jit, compiler_options=parallel.compiler_options(crowded=False))
    def epoch(state: Any, pairs: jax.Array, key: Any) -> tuple[Any, jax.Array]:
        places = jnp.arange(steps * size).reshape(steps, size) % pairs.shape[1]
        halves = jnp.arange(size) % 2
        return jax.lax.scan(
            lambda state, rows: step(state, pairs[0, rows], pairs[1 - halves, rows]),
            state,
            keys.shuffle(key, places, pairs.shape[1]),
        )

    for own in jax.random.split(key, epochs):
        state, terms = epoch(state, pairs, own)
        history.append(np.asarray(terms).mean(0))
    if not np.isfinite(history[-1]).all():
        raise FloatingPointError("the purifier diverged, to NaN or infinity: lower its lr")
    table = pd.DataFrame(history, columns=["squared_error", "generator_loss", "discriminator_loss"])
    return state[0].generator, table.assign(epoch=table.index + 1)
