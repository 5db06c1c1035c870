"""The compiled programs that start and advance a tile: members stacked on a first axis."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jreg.training import stopping, tracing
from jreg.training.epoch import Brief, Data, Epoch, State
from jreg.training.plan import Plan


class Programs:
    """Every program that a plan can need, traced and ready to compile.

    Attributes:
        ahead: those to compile before training, so that which members stop, and when, compiles
            nothing. The rest are for the few members that may be left when others diverge.
    """

    def __init__(
        self, epoch: Epoch, plan: Plan, data: Data, brief: Brief, variables: Any, device: Any
    ) -> None:
        """`brief` and `variables` are the shapes of one member's."""
        self._full_steps, self._device, self._plan = epoch.full_steps, device, plan
        state = tracing.shapes(jax.eval_shape(epoch.start, data, brief, variables))
        self._by_width: dict[int, list[tracing.Program]] = {}
        for width in plan.widths:
            crowded = plan.crowded and width == plan.widths[0]
            lower = functools.partial(tracing.lower, device=device, crowded=crowded)
            tile = tracing.stacked((brief, state), width)
            if plan.epochs_per_call:
                loop = functools.partial(_loop, epoch, plan.epochs_per_call)
                self._by_width[width] = [lower(loop, data, *tile, np.int32(0), donate=(2,))]
            else:
                self._by_width[width] = _parts(lower, epoch, plan.steps_per_call, data, *tile)
        tile = tracing.stacked((brief, variables), plan.widths[0])
        self._start = tracing.lower(_each(epoch.start), data, *tile, device=device)
        self.ahead = [
            *(p for width in plan.sure_widths for p in self._by_width[width]),
            self._start,
        ]

    def start(self, data: Data, brief: Brief, variables: Any) -> State:
        """The first state of a tile of the plan's full width."""
        return self._start(data, brief, variables)

    def advance(
        self, data: Data, brief: Brief, state: State, least: int, cancelled: threading.Event
    ) -> tuple[State, Any]:
        """Train for a moment, or until fewer than `least` members are running.

        This uses up `state`. It returns the next, and the records [member, epoch, score]. If a long
        epoch is `cancelled`, it returns the state from before that epoch.
        """
        programs = self._by_width[len(brief.seed)]
        if self._plan.epochs_per_call:
            return programs[0](data, brief, state, np.int32(least))
        begin, step, end = programs
        brief, stride = jax.device_put(brief, self._device), self._plan.steps_per_call
        agenda, midway = begin(data, brief, state)
        for first in range(0, self._full_steps, stride):
            jax.block_until_ready(midway.step)  # or every call would be queued at once
            if cancelled.is_set():
                return state, np.empty((len(brief.seed), 0, 0))
            count = np.int32(min(stride, self._full_steps - first))
            midway = step(data, brief, state.initial_params, agenda, midway, count)
        state, record = end(data, brief, state, agenda, midway)
        return state, np.asarray(record)[:, None]


class _Loop(NamedTuple):
    epochs: jax.Array
    state: State
    records: jax.Array


def _loop(
    epoch: Epoch, most: int, data: Data, brief: Brief, state: State, least: jax.Array
) -> tuple[State, jax.Array]:
    def one_epoch(data: Data, brief: Brief, state: State) -> tuple[State, jax.Array]:
        agenda, midway = epoch.begin(data, brief, state)
        step = functools.partial(epoch.step, data, brief, state.initial_params, agenda)
        midway = jax.lax.fori_loop(0, epoch.full_steps, lambda _, midway: step(midway), midway)
        return epoch.end(data, brief, state, agenda, midway)

    def unfinished(loop: _Loop) -> jax.Array:
        return (loop.epochs < most) & (
            stopping.running(loop.state.tracker, brief.rule).sum() >= least
        )

    def advance(loop: _Loop) -> _Loop:
        state, record = _each(one_epoch)(data, brief, loop.state)
        return _Loop(loop.epochs + 1, state, loop.records.at[:, loop.epochs].set(record))

    columns = 1 + epoch.score.results.shape[1] + len(epoch.probes)
    records = jnp.zeros((len(brief.seed), most, columns), jnp.float32)
    done = jax.lax.while_loop(unfinished, advance, _Loop(jnp.int32(0), state, records))
    return done.state, done.records


def _parts(
    lower: Any, epoch: Epoch, steps_per_call: int, data: Data, brief: Brief, state: State
) -> list[tracing.Program]:
    def take_steps(
        data: Data, brief: Brief, params: Any, agenda: Any, midway: Any, count: Any
    ) -> Any:
        def step(_: Any, midway: Any) -> Any:
            return _each(epoch.step)(data, brief, params, agenda, midway)

        return step(0, midway) if steps_per_call == 1 else jax.lax.fori_loop(0, count, step, midway)

    agenda, midway = jax.eval_shape(_each(epoch.begin), data, brief, state)
    arguments = data, brief, state.initial_params, agenda, midway, np.int32(0)
    return [
        lower(_each(epoch.begin), data, brief, state),
        lower(take_steps, *arguments, donate=(4,)),
        lower(_each(epoch.end), data, brief, state, agenda, midway),
    ]


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    """Map `function(data, brief, ...)` over a tile. All of its members share the data."""

    def on_tile(data: Data, brief: Brief, *rest: Any) -> Any:
        if len(brief.seed) > 1:
            return jax.vmap(functools.partial(function, data))(brief, *rest)
        # Without vmap, convolutions keep their fast forms and conditionals stay conditional.
        alone = jax.tree.map(lambda leaf: leaf[0], (brief, *rest))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], function(data, *alone))

    return on_tile
