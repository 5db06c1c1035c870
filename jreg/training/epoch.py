"""One member's epoch, as pure functions: shuffle, steps, validation and the stopping rule."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jreg import checks, hashing, keys, parallel, schedules
from jreg.training import linen, stopping, tracing
from jreg.training.linen import Variables
from jreg.training.network import Network
from jreg.training.recipe import Batch
from jreg.training.step import Learner, Moment, restate, start, step
from jreg.training.streaming import Fetcher

_INITIAL, _ORDER, _NOISE, _VALIDATION = range(4)  # what a key is for
_ACCELERATOR_CHUNKS, _ACCELERATOR_ELEMENTS = 8, 1 << 19  # of validation inputs at once


class Data(NamedTuple):
    """The rows that all members share."""

    train: Batch
    valid: Batch | None


class Brief(NamedTuple):
    """All that sets a member apart. It never changes."""

    floats: dict[str, Any]
    seed: Any
    rule: stopping.Rule
    rows: Any  # [steps × batch_size]: indices of its training rows, then filler
    size: Any  # how many of `rows` are real
    held_out: Any  # likewise for validation; None for all of `Data.valid`, or for no validation
    held_out_size: Any
    total_steps: Any  # what `Context.progress` is a share of
    last_step: Any  # the steps after this many change nothing; or None


class State(NamedTuple):
    learner: Learner
    initial_params: Any
    best: Variables
    tracker: stopping.Tracker


class Layout(NamedTuple):
    """How an epoch is cut into batches."""

    steps: int
    batch_size: int
    tail: int  # the rows of a last batch that is cut short; 0 if it is padded instead
    validation_rows: int = 0  # that dataset metrics are given, padding included


class Agenda(NamedTuple):
    """An epoch's steps."""

    rows: jax.Array  # [step, batch_size]
    weight: jax.Array
    moments: Moment


class Midway(NamedTuple):
    """Part of the way through an epoch."""

    learner: Learner
    step: jax.Array
    losses: jax.Array  # summed over the steps, for each place in the batch
    readings: dict[str, jax.Array]  # the probes', summed likewise


@dataclasses.dataclass(frozen=True, eq=False)
class Epoch:
    """An epoch is `begin`, then `step` as often as `full_steps`, then `end`."""

    layout: Layout
    chunk: int
    monitor: int  # an index into the scores
    sign: int  # -1 if higher is better
    initialize: tracing.Frozen
    start_learner: tracing.Frozen
    update: tracing.Frozen
    update_tail: tracing.Frozen | None
    restate: tracing.Frozen | None  # for averaged parameters that need batch statistics
    forward: tracing.Frozen
    score: tracing.Frozen
    examine: tracing.Frozen | None  # takes the place of those two, if a metric needs the model
    dataset_scores: Mapping[int, tracing.Frozen]  # by index into the scores
    warmups: tuple[float | None, ...]  # the steps of each warm-up in `update`; None if traced

    @classmethod
    def trace(cls, network: Network, data: Data, layout: Layout, monitor: int, sign: int) -> Epoch:
        freeze = network.structure.freeze
        start_learner = freeze(start, network.variables)
        zero = np.float32(0)
        moment = Moment._make((np.zeros(2, np.uint32), np.int32(0), zero, zero, np.False_))

        def update(rows: int) -> tracing.Frozen:
            batch = tracing.shapes(data.train, rows)
            return freeze(step, start_learner.results, network.variables["params"], batch, moment)

        restating = None
        if linen.STATISTICS in (start_learner.results.average or ()):
            batch = tracing.shapes(data.train, layout.batch_size)
            restating = freeze(restate, start_learner.results, batch, moment, np.float32(0))
        valid, dataset_scores = data.valid or data.train, {}
        if layout.validation_rows:
            traces = network.trace_dataset_scores(layout.validation_rows, valid.y.dtype, False)
            dataset_scores = {network.scores.index(name): trace for name, trace in traces.items()}
        with schedules.collect_warmups("evaluated") as warmups:
            full_update = update(layout.batch_size)
        return cls(
            layout=layout,
            chunk=network.chunk,
            monitor=monitor,
            sign=sign,
            initialize=network.initialize,
            start_learner=start_learner,
            update=full_update,
            update_tail=update(layout.tail) if layout.tail else None,
            restate=restating,
            forward=network.forward(valid.x.dtype),
            score=network.score(valid.y.dtype),
            examine=network.examine(valid.x.dtype, valid.y.dtype),
            dataset_scores=dataset_scores,
            warmups=tuple(None if checks.is_traced(w) else float(np.max(w)) for w in warmups),
        )

    @property
    def full_steps(self) -> int:
        return self.layout.steps - bool(self.layout.tail)

    @property
    def state(self) -> State:
        """The shapes of a member's state."""
        variables = self.initialize.results
        return State(self.start_learner.results, variables["params"], variables, stopping.Tracker())

    @property
    def probes(self) -> list[str]:
        """The names of the penalties and the probes' readings, which end an epoch's record."""
        return sorted(self.update.results[2])

    @property
    def traces(self) -> list[tracing.Frozen]:
        parts = self.initialize, self.start_learner, self.update, self.update_tail, self.restate
        scores = self.forward, self.score, self.examine, *self.dataset_scores.values()
        return [part for part in (*parts, *scores) if part]

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for epochs that are the same computation, and so can share programs."""
        return self._options, tuple(self.traces)

    @functools.cached_property
    def digest(self) -> hashing.Digest:
        """`key`, in a form that is the same in any process and on any device."""
        digests = [trace.portable_digest for trace in self.traces]
        exact = all(digest.exact for digest in digests)
        return hashing.hash_value((self._options, digests))._replace(exact=exact)

    @property
    def training_digest(self) -> str:
        """Of the initialisation and the step alone, for any device."""
        traces = self.initialize, self.start_learner, self.update
        return hashing.hash_value([trace.portable_digest for trace in traces]).hex

    @property
    def _options(self) -> Hashable:
        return self.layout, self.monitor, self.sign, tuple(self.dataset_scores)

    def start(self, data: Data, brief: Brief, variables: Variables | None) -> State:
        """The state before the first epoch, from `variables` or else from the member's seed."""
        if variables is None:
            x = _take(data.train.x, brief.rows[jnp.arange(self.chunk) % brief.size])
            variables = self.initialize(brief.floats, _words(brief, _INITIAL, 0), x)
        learner = self.start_learner(brief.floats, variables)
        return State(learner, variables["params"], variables, stopping.Tracker())

    def begin(self, data: Data, brief: Brief, state: State) -> tuple[Agenda, Midway]:
        steps, batch_size, *_ = self.layout
        places = jnp.arange(steps * batch_size, dtype=jnp.int32).reshape(steps, batch_size)
        real = places < brief.size
        # Padding repeats the member's own rows, so the model never sees one that is held out.
        order_key = keys.wrap(_words(brief, _ORDER, state.tracker.epoch))
        rows = _take(brief.rows, keys.shuffle(order_key, places % brief.size, brief.size))
        weight = jnp.where(real, _take(data.train.weight, rows), 0)
        counts = state.tracker.epoch * steps + jnp.arange(steps, dtype=jnp.int32)
        moments = Moment(
            words=jax.vmap(functools.partial(_words, brief, _NOISE))(counts),
            taken=counts,
            progress=counts.astype(jnp.float32) / brief.total_steps,
            divisor=real.sum(1, dtype=jnp.float32) * (weight.sum() / brief.size),
            warming_up=jnp.full(steps, state.tracker.epoch < brief.rule.min_epochs),
        )
        if brief.last_step is not None:
            weight = jnp.where(counts[:, None] < brief.last_step, weight, 0)
        sums = jax.tree.map(jnp.zeros_like, self.update.results[1:])
        agenda = Agenda(rows.astype(jnp.uint32), weight, moments)
        return agenda, Midway(state.learner, jnp.uint32(0), *sums)

    def step(
        self, data: Data, brief: Brief, initial_params: Any, agenda: Agenda, midway: Midway
    ) -> Midway:
        batch, moment = _batch(data, agenda, midway.step, self.layout.batch_size)
        learner, *more = _update(self.update, brief, midway.learner, initial_params, batch, moment)
        sums = jax.tree.map(jnp.add, [midway.losses, midway.readings], more)
        return Midway(learner, midway.step + 1, *sums)

    def end(
        self, data: Data, brief: Brief, state: State, agenda: Agenda, midway: Midway
    ) -> tuple[State, jax.Array]:
        """The next state, and the epoch's record: training loss, validation scores and probes."""
        learner, total, readings = midway.learner, midway.losses.sum(), midway.readings
        if self.update_tail:
            batch, moment = _batch(data, agenda, midway.step, self.layout.tail)
            learner, losses, last = _update(
                self.update_tail, brief, learner, state.initial_params, batch, moment
            )
            total, readings = total + losses.sum(), jax.tree.map(jnp.add, readings, last)
            if linen.STATISTICS in learner.variables:  # those of a few rows would corrupt them
                statistics = {linen.STATISTICS: midway.learner.variables[linen.STATISTICS]}
                learner = learner._replace(variables=learner.variables | statistics)
        train_loss = (total / agenda.weight.sum()).astype(jnp.float32)
        learner = self._restated(data, brief, agenda, learner)
        variables = learner.deployed
        healthy = jnp.isfinite(train_loss)
        for leaf in jax.tree.leaves(variables["params"]):
            healthy &= jnp.isfinite(leaf).all()

        if data.valid is None and brief.held_out is None:
            scores = jnp.full(self.score.results.shape[1], jnp.nan, jnp.float32)
            score = -state.tracker.epoch.astype(jnp.float32)  # the latest epoch is the best
        else:
            scores = self._validate(data, brief, variables)
            score = self.sign * scores[self.monitor]
        # If the loss is always 0, the penalties are the objective, and later epochs lower it.
        prefer_later = (score == 0) & (train_loss == 0) & (self.monitor == 0)
        tracker = stopping.update(state.tracker, brief.rule, score, healthy, prefer_later)
        improved = tracker.best_epoch > state.tracker.best_epoch
        best = jax.tree.map(lambda new, old: jnp.where(improved, new, old), variables, state.best)
        means = [readings[name] / self.layout.steps for name in self.probes]
        record = jnp.hstack([train_loss, scores, *means])
        return State(learner, state.initial_params, best, tracker), record

    def _restated(self, data: Data, brief: Brief, agenda: Agenda, learner: Learner) -> Learner:
        """Give averaged parameters the statistics that they have on the epoch's full batches."""
        if (restate := self.restate) is None:
            return learner

        def add(step: jax.Array, learner: Learner) -> Learner:
            batch, moment = _batch(data, agenda, step, self.layout.batch_size)
            return restate(brief.floats, learner, batch, moment, 1 / jnp.float32(step + 1))

        return jax.lax.fori_loop(0, self.full_steps, add, learner)

    def _validate(self, data: Data, brief: Brief, variables: Variables) -> jax.Array:
        source = data.valid or data.train
        size = len(source.y) if brief.held_out is None else brief.held_out_size

        def get_rows(positions: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Their indices into `source` and their weights. Padding repeats the last row."""
            rows = jnp.minimum(positions, size - 1)
            rows = rows if brief.held_out is None else _take(brief.held_out, rows)
            return rows, jnp.where(positions < size, _take(source.weight, rows), 0)

        def score_chunk(index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            rows, weight = get_rows(index * self.chunk + jnp.arange(self.chunk))
            x, y = _take((source.x, source.y), rows)
            model = brief.floats, variables, _words(brief, _VALIDATION, index)
            outputs = self.forward(*model, x)
            scores = (
                self.examine(*model, x, y) if self.examine else self.score(model[0], outputs, y)
            )
            total = (weight[:, None] * scores).sum(0, where=weight[:, None] > 0)
            return total, weight.sum(), outputs

        # An accelerator needs more rows than a chunk has to be busy.
        fitting = _ACCELERATOR_ELEMENTS // self.forward.arguments[-1].size
        group = 1 if parallel.on_cpu() else min(max(fitting, 1), _ACCELERATOR_CHUNKS)
        block = group * self.chunk

        def add(index: jax.Array, carry: Any) -> Any:
            if group == 1:
                total, weight, outputs = score_chunk(index)
            else:
                total, weight, outputs = jax.vmap(score_chunk)(index * group + jnp.arange(group))
                total, weight = total.sum(0), weight.sum()
            stored = carry[2].at[index].set(outputs.reshape(carry[2].shape[1:])) if stores else None
            return carry[0] + total, carry[1] + weight, stored

        like, stores, capacity = (
            self.forward.results,
            self.dataset_scores,
            self.layout.validation_rows,
        )
        shape = math.ceil(capacity / block), block, *like.shape[1:]
        zeros = jnp.zeros(self.score.results.shape[1], jnp.float32), jnp.float32(0)
        initial = *zeros, jnp.zeros(shape, like.dtype) if stores else None
        total, weight, stored = jax.lax.fori_loop(0, -(-size // block), add, initial)
        scores = total / weight
        for column, metric in self.dataset_scores.items():
            rows, weights = get_rows(positions := jnp.arange(capacity))
            outputs = _take(stored.reshape(-1, *shape[2:]), jnp.minimum(positions, size - 1))
            score = metric(brief.floats, outputs, _take(source.y, rows), weights)
            scores = scores.at[column].set(score)
        return scores


def _update(
    update: tracing.Frozen, brief: Brief, old: Learner, initial: Any, batch: Batch, moment: Moment
) -> tuple[Learner, jax.Array, dict[str, jax.Array]]:
    learner, losses, readings = update(brief.floats, old, initial, batch, moment)
    if brief.last_step is not None:
        counts = moment.taken < brief.last_step
        learner = jax.tree.map(lambda new, old: jnp.where(counts, new, old), learner, old)
    return learner, losses, readings


def _words(brief: Brief, purpose: int, index: Any) -> jax.Array:
    """A key, as plain data. Every key derives from the seed, the purpose and an index alone."""
    key = jax.random.fold_in(jax.random.fold_in(keys.key(brief.seed), purpose), index)
    return jax.random.key_data(key)


def _take(tree: Any, rows: jax.Array) -> Any:
    def take(part: Any) -> jax.Array:
        fetched = isinstance(part, Fetcher)
        return part.take(rows) if fetched else part.at[rows].get(mode="promise_in_bounds")

    return jax.tree.map(take, tree, is_leaf=lambda part: isinstance(part, Fetcher))


def _batch(data: Data, agenda: Agenda, step: jax.Array, size: int) -> tuple[Batch, Moment]:
    rows, weight, moment = jax.tree.map(lambda array: array[step], agenda)
    return _take(data.train, rows[:size])._replace(weight=weight[:size]), moment
