"""From a recipe and a population to each member's part: what it shares, and how it is run."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jreg import checks, schedules
from jreg.training.dataset import Schema
from jreg.training.network import Network, as_floats
from jreg.training.population import FIT_OPTIONS, Population
from jreg.training.recipe import RecipeFunction
from jreg.training.structure import Structure


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `fit` that decide the result."""

    epochs: int
    batch_size: int | None
    patience: int | None
    min_delta: float
    monitor: str
    min_epochs: int = 0

    def __post_init__(self) -> None:
        checks.count("epochs", self.epochs)
        for name in ("batch_size", "patience"):
            if getattr(self, name) is not None:
                checks.count(name, getattr(self, name))
        checks.non_negative("min_delta", self.min_delta)
        checks.count("min_epochs", self.min_epochs, least=0)
        if not isinstance(self.monitor, str):
            raise ValueError(
                f'monitor must be "loss" or the name of a metric, not {self.monitor!r}'
            )
        object.__setattr__(self, "monitor", self.monitor.removeprefix("valid_"))

    def overridden(self, setting: Mapping[str, Any]) -> Options:
        return dataclasses.replace(self, **{k: setting[k] for k in FIT_OPTIONS if k in setting})

    def steps(self, rows: int) -> dict[str, int]:
        """What `h` says of the steps, for a member with this many training rows."""
        per_epoch = math.ceil(rows / (self.batch_size or rows))
        if self.patience is None:  # with patience, `epochs` may stand for no limit
            checks.count("the number of steps", per_epoch * self.epochs)
        return {"steps_per_epoch": per_epoch, "total_steps": per_epoch * self.epochs}


class Cast(NamedTuple):
    """A member's part in the training: what it shares with others, and how it is run."""

    network: Network
    options: Options
    steps: int  # per epoch
    floats: Mapping[str, np.float32]
    warmup_steps: float = 0  # the longest of the warm-ups that the recipe builds


def cast(
    recipe: RecipeFunction,
    population: Population,
    sizes: Sequence[int],
    options: Options,
    schema: Schema,
    networks: dict[str, Network] | None = None,
) -> list[Cast]:
    """Trace the recipe once for each structure. `sizes` are the members' numbers of rows.

    Calls that share a dict of `networks` share their structures too.
    """
    networks = {} if networks is None else networks

    @functools.cache
    def cast_one(index: int, size: int) -> Cast:
        setting, floats = population.settings[index], population.floats(index)
        own = options.overridden(setting)
        fixed = {name: value for name, value in setting.items() if name not in floats}
        fixed |= own.steps(size)
        key = repr((sorted(fixed.items()), sorted(floats)))  # repr tells True from 1
        if key not in networks:
            networks[key] = Network(Structure(recipe, fixed, floats), schema)
        # With plain numbers, each method checks its arguments.
        with schedules.collect_warmups("built") as warmups:
            networks[key].structure.build(floats)
        steps, warmup_steps = fixed["steps_per_epoch"], float(max(map(np.max, warmups), default=0))
        return Cast(networks[key], own, steps, as_floats(floats), warmup_steps)

    return [cast_one(member.setting, size) for member, size in zip(population, sizes, strict=True)]
