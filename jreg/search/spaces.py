"""What a search draws from. Each dimension maps a place in [0, 1] to a value, and back."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jreg import checks
from jreg.training.population import grid, population

_EDGE = 0.1  # the share of a range, at each end, that counts as its edge


@dataclasses.dataclass(frozen=True)
class Range:
    """Floats from `low` to `high`; or whole numbers, if there is a `step`."""

    low: Any
    high: Any
    log: bool = False
    step: int | None = None

    def __post_init__(self) -> None:
        for end in (self.low, self.high):
            if isinstance(end, bool) or not isinstance(end, int | float) or not math.isfinite(end):
                raise ValueError(f"a range's ends must be finite numbers, not {end!r}")
        if not self.low < self.high:
            raise ValueError(f"a range needs low < high, not {self.low} and {self.high}")
        if self.log and self.low <= 0:
            raise ValueError(f"a range on a log scale must start above 0, not at {self.low}")

    def at(self, place: float) -> Any:
        low, high = self._ends
        value = low + float(place) * (high - low)
        value = math.exp(value) if self.log else value
        if self.step:
            value = self.low + self.step * round((value - self.low) / self.step)
        return min(max(value, self.low), self.high)

    def place(self, value: Any) -> float:
        low, high = self._ends
        return ((math.log(value) if self.log else value) - low) / (high - low)

    def edge(self, value: Any) -> str | None:
        """ "low" or "high", if the value is in the tenth of the range at that end."""
        if value == self.low or self.place(value) < _EDGE:
            return "low"
        return "high" if value == self.high or self.place(value) > 1 - _EDGE else None

    def described(self) -> dict[str, Any]:
        if self.step:
            return {"integer": [self.low, self.high], "log": self.log, "step": self.step}
        return {"log_uniform" if self.log else "uniform": [self.low, self.high]}

    @property
    def _ends(self) -> tuple[float, float]:
        margin = (self.step or 0) / 2  # so that the ends are drawn as often as their neighbours
        low, high = self.low - margin, self.high + margin
        return (math.log(low), math.log(high)) if self.log else (low, high)


@dataclasses.dataclass(frozen=True)
class Choice:
    """One of some options."""

    options: tuple[Any, ...]

    def at(self, place: float) -> Any:
        return self.options[min(int(place * len(self.options)), len(self.options) - 1)]

    def edge(self, value: Any) -> str | None:
        """ "low" or "high", if the value is the least or greatest of three or more numbers."""
        if len(self.options) < 3 or any(type(o) not in (int, float) for o in self.options):
            return None
        return {min(self.options): "low", max(self.options): "high"}.get(value)

    def described(self) -> dict[str, Any]:
        return {"choice": self.options}


Dimension = Range | Choice


def uniform(low: float, high: float) -> Range:
    """low + u · (high - low), for u uniform on [0, 1]."""
    return Range(_float(low), _float(high))


def log_uniform(low: float, high: float) -> Range:
    """low · (high / low)ᵘ, which suits rates and strengths. Source: Bergstra and Bengio 2012."""
    return Range(_float(low), _float(high), log=True)


def integer(low: int, high: int, *, step: int = 1, log: bool = False) -> Range:
    """One of low, low + step, ..., high. Whole numbers are structure, so each may compile."""
    for name, value in (("low", low), ("high", high)):
        checks.count(f"an integer range's {name}", value, least=1 - 2**31)
    checks.count("step", step)
    if (high - low) % step or (log and step > 1):
        raise ValueError(f"a step of {step} must lead from {low} to {high}, and on no log scale")
    return Range(int(low), int(high), bool(log), int(step))


def choice(options: Iterable[Any]) -> Choice:
    """One of the options, which are what a setting may hold. If any is a float, so are the ints."""
    settings = population(grid(choice=options)).settings
    return Choice(tuple({repr(s["choice"]): s["choice"] for s in settings}.values()))


def parse(name: str, described: Any) -> Dimension:
    """The dimension that a config or a saved run describes, such as {"uniform": [0, 1]}."""
    makers: Any = {"uniform": uniform, "log_uniform": log_uniform, "integer": integer}
    rest = dict(described) if isinstance(described, Mapping) else {}
    kind = next((key for key in rest if key in (*makers, "choice")), "")
    given = rest.pop(kind, None)
    allowed = {"step", "log"} if kind == "integer" else set()
    if (
        not isinstance(given, list | tuple)
        or set(rest) - allowed
        or (kind in makers and len(given) != 2)
    ):
        raise ValueError(
            f"{name} must look like {{ log_uniform = [1e-4, 1e-1] }}, {{ uniform = [0, 1] }}, "
            f"{{ integer = [1, 4] }} or {{ choice = [...] }}, not {described!r}"
        )
    try:
        return choice(given) if kind == "choice" else makers[kind](*given, **rest)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


class Space:
    """Hyperparameters, each a dimension or a fixed value."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise ValueError(
                'a space must be a dict, such as {"lr": search.log_uniform(1e-4, 0.1)}'
            )
        for name, value in given.items():
            if isinstance(value, list):
                raise ValueError(
                    f"{name} is a list: write search.choice({value}) to try each, or a tuple to "
                    "keep it as one value"
                )
        self._given = given
        self.dimensions: dict[str, Dimension] = {
            name: value for name, value in given.items() if isinstance(value, Dimension)
        }

    def at(self, places: Iterable[float]) -> dict[str, Any]:
        """The values at a point of the unit cube."""
        pairs = zip(self.dimensions.items(), places, strict=True)
        return {name: dimension.at(place) for (name, dimension), place in pairs}

    def setting(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Some drawn values, with the fixed ones."""
        return {**self._given, **values}

    def extremes(self) -> Sequence[dict[str, Any]]:
        """A few settings, which between them have every option and come close to every end."""
        counts = [len(d.options) for d in self.dimensions.values() if isinstance(d, Choice)]
        points = max([2, *counts])
        places = (min(max(index / (points - 1), 1e-6), 1 - 1e-6) for index in range(points))
        return [self.setting(self.at([place] * len(self.dimensions))) for place in places]


def _float(end: Any) -> Any:
    return float(end) if hasattr(end, "__float__") and not isinstance(end, bool) else end
