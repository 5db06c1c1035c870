"""Telling settings apart, grouping them, and finding the one that a user names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Settings = Sequence[Mapping[str, Any]]


def varied(settings: Settings) -> list[str]:
    """The keys whose values differ, or that only some settings have."""
    names = dict.fromkeys(name for setting in settings for name in setting)
    return [n for n in names if len({(n in s, s.get(n)) for s in settings}) > 1]


def as_keys(by: str | Sequence[str] | None) -> list[str]:
    return [by] if isinstance(by, str) else list(by or ())


def groups(settings: Settings, keys: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each setting's group by the values of `keys`, and each group's first setting."""
    if not keys:
        return np.arange(len(settings)), np.arange(len(settings))
    _check_keys("by", settings, keys)
    numbers: dict[Any, int] = {}
    group_of = [numbers.setdefault(tuple(map(s.get, keys)), len(numbers)) for s in settings]
    return np.array(group_of), np.unique(group_of, return_index=True)[1]


def find(settings: Settings, keys: Sequence[str], baseline: Any) -> int:
    """The group that `baseline` names: by some of its values, by one alone, or by its number."""
    firsts = groups(settings, keys)[1]
    rows = [{k: settings[i].get(k) for k in keys} if keys else settings[i] for i in firsts]
    if isinstance(baseline, Mapping):
        _check_keys("baseline", rows, list(baseline))
        wanted = {name: as_tuples(value) for name, value in baseline.items()}
        found = [i for i, row in enumerate(rows) if all(row.get(k) == wanted[k] for k in wanted)]
    elif isinstance(baseline, int | np.integer) and not keys:
        found = [int(baseline)] if 0 <= baseline < len(rows) else []
    else:
        found = [i for i, row in enumerate(rows) if as_tuples(baseline) in row.values()]
    if len(found) != 1:
        example = {name: rows[found[0] if found else 0].get(name) for name in varied(rows)}
        raise ValueError(
            f"the baseline {baseline!r} fits {len(found)} rows of the summary, but must fit one, "
            f"as {example} does"
        )
    return found[0]


def _check_keys(option: str, settings: Settings, keys: Sequence[str]) -> None:
    known = dict.fromkeys(name for setting in settings for name in setting)
    if unknown := [key for key in keys if key not in known]:
        raise ValueError(f"{option} names {unknown[0]!r}, which is not among {', '.join(known)}")


def as_tuples(value: Any) -> Any:
    """A value from JSON or TOML as a setting holds it."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value
