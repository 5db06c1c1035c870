"""Configs: reading a TOML file, overriding its values and checking every key."""

import dataclasses
import difflib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from jreg.data import public
from jreg.data.encoding import Scaling
from jreg.search import spaces
from jreg.search.tuning import STRATEGIES
from jreg.standard.keys import Fraction, Section, Share, Standard, Strength
from jreg.training.population import grid

Task = Literal["classification", "multilabel", "regression"]


class Data(Section):
    source: str
    task: Task | None = None
    scaling: Scaling = "auto"
    test_fraction: Fraction = 0.2
    valid_fraction: Fraction | None = None
    seed: NonNegativeInt = 0


class Population(Section):
    seeds: Any = 5  # `population` checks it
    resample: Literal["bootstrap", "kfold", "none"] = "bootstrap"
    folds: Annotated[int, Field(ge=2)] = 5
    static: list[str] = []


class Fit(Section):
    epochs: PositiveInt
    batch_size: PositiveInt | Literal["full"] = 128
    patience: PositiveInt | None = None
    min_epochs: NonNegativeInt = 0
    min_delta: Strength = 0.0
    monitor: str = "loss"
    snapshots: NonNegativeInt = 0
    keep: PositiveInt | None = None


class Search(Section):
    trials: PositiveInt
    strategy: Literal[tuple(STRATEGIES)] = "quasi_random"  # type: ignore[valid-type]
    seed: NonNegativeInt = 0
    # The strategies' options, which have the defaults:
    factor: PositiveInt | None = None
    min_epochs: PositiveInt | None = None
    rounds: PositiveInt | None = None
    shrink: Share | None = None
    batch: PositiveInt | None = None
    prune: bool | None = None

    def options(self) -> dict[str, Any]:
        """The arguments of `tune`."""
        given = self.model_dump(exclude_none=True, exclude={"trials", "strategy", "seed"})
        kind = STRATEGIES[self.strategy]
        for name in sorted(set(given) - {field.name for field in dataclasses.fields(kind)}):
            raise ValueError(f"search.{name} has no effect with the strategy {self.strategy}")
        return {"trials": self.trials, "strategy": kind(**given), "seed": self.seed}


class Report(Section):
    metric: str | None = None
    baseline: Any = None
    by: str | list[str] | None = None
    intervals: Literal["seeds_and_rows", "seeds"] | None = None
    margin: Annotated[float, Field(gt=0)] | None = None


class Config(Section):
    data: Data
    recipe: dict[str, Any] = {}
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    space: dict[str, Any] = {}
    search: Search | None = None
    population: Population = Population()
    fit: Fit
    report: Report = Report()

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> Config:
        """The config that a run saved, in which every default is spelt out."""
        population = dict(saved["population"])
        if population["resample"] != "kfold":
            del population["folds"]
        return _checked(cls, {**saved, "population": population})

    @property
    def varied(self) -> list[str]:
        return [*self.sweep, *self.space]

    def dimensions(self) -> dict[str, spaces.Dimension]:
        return {name: spaces.parse(f"space.{name}", given) for name, given in self.space.items()}

    def settings(self) -> list[dict[str, Any]]:
        """Every combination of the swept values, or a search's extremes, with the fixed values."""
        for name in (name for name in self.varied if name in self.recipe):
            raise ValueError(f"{name} is in both [recipe] and [{self.table_of(name)[:-1]}]")
        if bool(self.search) != bool(self.space):
            raise ValueError("[search] and [space] go together: one says how, the other where")
        if self.space and self.sweep:
            name = next(iter(self.sweep))
            raise ValueError(f"a search has no [sweep]: write space.{name} = {{ choice = [...] }}")
        varied = spaces.Space(self.dimensions()).extremes() if self.space else grid(**self.sweep)
        return [{**self.recipe, **values} for values in varied]

    def standard(self, setting: Mapping[str, Any]) -> dict[str, Any]:
        """A setting, checked against the built-in recipe."""
        places = {name: self.table_of(name) for name in setting}
        given = {name: _as_lists(value) for name, value in setting.items()}
        return _checked(Standard, given, places).model_dump(exclude_none=True)

    def table_of(self, name: str) -> str:
        """Where a hyperparameter is set, as a prefix to its name."""
        return "sweep." if name in self.sweep else "space." if name in self.space else "recipe."


def read(path: Path, overrides: Sequence[str] = ()) -> Config:
    """The config in a file, after overrides such as "fit.epochs=5".

    A path in the file is relative to the file; one in an override, to the working directory.
    """
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    overridden = {_override(tables, override) for override in overrides}
    config = _checked(Config, tables)
    if config.data.source not in public.NAMES:
        base = Path() if "data.source" in overridden else path.parent
        config.data.source = str((base / Path(config.data.source).expanduser()).resolve())
    return config


def with_batch_size(values: dict[str, Any]) -> dict[str, Any]:
    """TOML has no None, so a config calls the full batch "full"."""
    return values | {"batch_size": None} if values.get("batch_size") == "full" else values


def assignments(texts: Sequence[str]) -> dict[str, Any]:
    """A setting's values, from texts such as "dropout=0.2"."""
    if wrong := [text for text in texts if "=" not in text]:
        raise ValueError(f"a value is given as key=value, not {wrong[0]!r}")
    pairs = (text.split("=", 1) for text in texts)
    return with_batch_size({key.strip(): _value(text.strip()) for key, text in pairs})


def _override(tables: dict[str, Any], override: str) -> str:
    """Apply "table.key=value", and return "table.key". With no value, the key is removed."""
    place, equals, text = (part.strip() for part in override.partition("="))
    table, _, key = place.partition(".")
    if not (equals and key and isinstance(tables.setdefault(table, {}), dict)):
        raise ValueError(f"an override looks like table.key=value, not {override!r}")
    # A hyperparameter is fixed, swept or searched, and setting it as one ends the others.
    rivals = ("recipe", "sweep", "space")
    held = [tables.get(name) for name in (rivals if table in rivals else [table])]
    removed = [part.pop(key) for part in held if isinstance(part, dict) and key in part]
    if not text and not removed:
        raise ValueError(f"{place} cannot be removed: it is not in the config")
    if text:
        tables[table][key] = _value(text)
    return place


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text  # the shell has taken a string's quotes


def _as_lists(value: Any) -> Any:
    return list(map(_as_lists, value)) if isinstance(value, tuple) else value


def _checked[SomeSection: Section](
    section: type[SomeSection], values: Any, places: Mapping[str, str] = {}
) -> SomeSection:
    """Validate `values`, and put the first fault on one line. `places` gives keys their tables."""
    try:
        return section.model_validate(values)
    except pydantic.ValidationError as error:
        # A mistyped key also makes the right one missing, and is the better thing to report.
        # Of the forms that a key may take, the one that matched furthest has the telling fault.
        fault = min(error.errors(), key=lambda f: (f["type"] != "extra_forbidden", -len(f["loc"])))
    path = [str(part) for part in fault["loc"][: 2 if section is Config else 1]]
    name = places.get(path[0], "") + ".".join(path)
    if fault["type"] == "missing":
        raise ValueError(f"the config needs {name}")
    if fault["type"] != "extra_forbidden":
        raise ValueError(f"{name}: {fault['msg'].removeprefix('Input ')}, not {fault['input']!r}")
    owner: Any = section.model_fields[path[0]].annotation if len(path) > 1 else section
    owner = Search if owner == Search | None else owner
    close = difflib.get_close_matches(path[-1].lower(), owner.model_fields, n=1)
    hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(owner.model_fields)}"
    raise ValueError(f"unknown config key {name}: {hint}")
