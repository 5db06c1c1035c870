"""How the copies of a recipe differ: settings × seeds × folds."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jreg import checks
from jreg.training.resampling import Resampling

MAX_MEMBERS = 1_000_000
FIT_OPTIONS = ("epochs", "batch_size", "patience", "min_epochs")  # a setting may override these
RESERVED = frozenset(
    ("setting", "seed", "fold", "status", "best_epoch", "train_loss", "valid_loss")
) | {"members", "diverged", "steps_per_epoch", "total_steps"}


class Member(NamedTuple):
    setting: int  # an index into the population's settings
    seed: int
    fold: int  # 0 without folds


@dataclasses.dataclass(frozen=True)
class Population:
    """What `population` returns: its members in order, and their settings."""

    settings: tuple[dict[str, Any], ...]
    members: tuple[Member, ...] = dataclasses.field(repr=False)
    resample: Resampling | None
    static: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Member]:
        return iter(self.members)

    def extended(self, more: Population) -> Population:
        """This population, and then another's members, whose resampling it takes."""
        if not self.members:
            return more
        first = len(self.settings)
        members = (member._replace(setting=first + member.setting) for member in more)
        static = tuple(dict.fromkeys(self.static + more.static))
        return Population(self.settings + more.settings, (*self, *members), more.resample, static)

    def floats(self, setting: int) -> dict[str, float]:
        """The values of a setting that are traced. The rest are its structure."""
        values = self.settings[setting].items()
        return {k: v for k, v in values if isinstance(v, float) and k not in self.static}


def grid(**values: Iterable[Any]) -> list[dict[str, Any]]:
    """Every combination of the values, as a list of settings. The last key varies fastest."""
    for name, options in values.items():
        if isinstance(options, str) or not isinstance(options, Iterable):
            raise ValueError(
                f"grid needs a list of values for each key: write {name}=[{options!r}]"
            )
    lists = {name: list(options) for name, options in values.items()}
    if empty := [name for name, options in lists.items() if not options]:
        raise ValueError(f"there are no values to try for {empty[0]!r}")
    check_size(math.prod(map(len, lists.values())))
    return [dict(zip(lists, row, strict=True)) for row in itertools.product(*lists.values())]


def population(
    settings: Iterable[Mapping[str, Any]] = ({},),
    *,
    seeds: int | Iterable[int] = 1,
    resample: Resampling | None = None,
    static: Sequence[str] = (),
) -> Population:
    """A member for each setting, seed and fold, in that order.

    Args:
        settings: dicts of hyperparameters. Floats are traced, and a key that mixes ints and floats
            is float. Ints, strings, bools, tuples and None are structure: each distinct structure
            compiles once.
        seeds: a count, or the seeds themselves. A seed fixes the initial weights, the resample,
            the batch order and the dropout masks, in every setting alike.
        resample: `Bootstrap()`, `KFold(k)`, or None to train on every row.
        static: float keys to treat as structure, for code that branches on their values.
    """
    if isinstance(resample, type) or not isinstance(resample, Resampling | None):
        raise ValueError(f"resample must be jreg.Bootstrap(), jreg.KFold(k) or None: {resample!r}")
    cleaned = _clean_settings([settings] if isinstance(settings, Mapping) else list(settings))
    static = (static,) if isinstance(static, str) else tuple(static)
    for name in static:
        if not any(name in setting for setting in cleaned):
            raise ValueError(f"static names {name!r}, which is in no setting")
    axes = (range(len(cleaned)), _clean_seeds(seeds), range(resample.folds if resample else 1))
    check_size(math.prod(map(len, axes)))
    members = tuple(itertools.starmap(Member, itertools.product(*axes)))
    return Population(cleaned, members, resample, static)


def check_size(members: int) -> None:
    if members > MAX_MEMBERS:
        raise ValueError(f"{members:,} members is past the limit of {MAX_MEMBERS:,}")


def _clean_seeds(seeds: int | Iterable[int]) -> Sequence[int]:
    if not isinstance(seeds, Iterable):
        checks.count("seeds", seeds)
        return range(seeds)
    seeds = list(seeds)
    for seed in seeds:
        checks.count("each seed", seed, least=0)
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds must be a count, or a list with no repeats, not {seeds}")
    return [int(seed) for seed in seeds]


def _clean_settings(settings: list[Any]) -> tuple[dict[str, Any], ...]:
    if not settings or not all(isinstance(setting, Mapping) for setting in settings):
        raise ValueError("settings must be a list of one or more dicts, such as jreg.grid gives")
    for name in {name for setting in settings for name in setting}:
        if name in RESERVED or not isinstance(name, str):
            raise ValueError(f"{name!r} cannot name a hyperparameter: choose another string")
    cleaned = [{name: _plain(name, value) for name, value in s.items()} for s in settings]
    floats = {name for s in cleaned for name, value in s.items() if isinstance(value, float)}
    return tuple(
        {k: float(v) if k in floats and type(v) is int else v for k, v in setting.items()}
        for setting in cleaned
    )


def _plain(name: str, value: Any) -> Any:
    """`value` in the built-in types that a saved run can hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_plain(name, item) for item in value)
    if not isinstance(value, int | float | str | None):
        raise ValueError(
            f"{name!r} is a {type(value).__name__}, but a setting holds numbers, strings, bools, "
            "tuples and None: give it a name, and look that up in the recipe"
        )
    if isinstance(value, float) and np.isnan(value):
        raise ValueError(f"{name!r} is NaN")
    return value
