"""Notices for a sweep that did not vary what it was meant to."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jreg import checks, grouping
from jreg.record import Record
from jreg.training.population import FIT_OPTIONS, Population
from jreg.training.session import Session

_LISTED_SETTINGS = 6


def notice_unused_keys(
    population: Population,
    session: Session,
    swept: Collection[str] = (),
    ignored: Collection[str] = (),
) -> list[str]:
    """Give a `Notice` for the keys whose values never change the computation, and return them.

    A structural key that other keys already tell apart is taken for a label, unless it is `swept`.
    """
    members = {member.setting: index for index, member in enumerate(population)}
    traced = {s: (session.entries[m].cast.network, session.epochs[m]) for s, m in members.items()}

    @functools.cache
    def is_float_used(name: str, network: Any, epoch: Any) -> bool:
        traces = epoch.update, *epoch.traces, *network.traces
        return any(trace.used_arguments[0][name] for trace in traces)

    def is_unused(name: str) -> bool:
        groups: dict[Any, dict[Any, Any]] = defaultdict(dict)  # by all other structural values
        float_values, other_values = set(), set()
        for setting, (network, epoch) in traced.items():
            values, floats = population.settings[setting], network.structure.floats
            if name in floats and is_float_used(name, network, epoch):
                return False
            if name in floats:
                float_values.add(values[name])
            structure = {k: k in floats or (v,) for k, v in values.items() if k != name}
            value = name in floats or (values.get(name),)
            groups[frozenset(structure.items())][value] = epoch.digest, *network.digests.values()
            other_values.add(frozenset(item for item in values.items() if item[0] != name))
        if any(len(set(group.values())) > 1 for group in groups.values()):
            return False
        is_label = name not in swept and len(other_values) == len(traced)
        return len(float_values) > 1 or (not is_label and max(map(len, groups.values())) > 1)

    varied = (n for n in grouping.varied(population.settings) if n not in (*FIT_OPTIONS, *ignored))
    if unused := list(filter(is_unused, varied)):
        checks.notice(
            f"the recipe never reads {', '.join(map(repr, unused))}, or reads it to no effect: "
            "all of its values compute the same, so this sweep does not test it"
        )
    return unused


def notice_ties(record: Record, ignored: Collection[str]) -> None:
    """Give a `Notice` if different settings have exactly equal scores in every member and epoch."""
    settings = record.population.settings
    if len(settings) < 2:
        return
    scores = np.ascontiguousarray(record.history[:, : len(record.reported)])
    hashes, ends = defaultdict(hashlib.sha256), np.cumsum(record.epochs).tolist()  # type: ignore[var-annotated]
    for member, start, end, status in zip(
        record.population, [0, *ends], ends, record.status, strict=False
    ):
        if status != "diverged":
            hashes[member.setting].update(scores[start:end].tobytes())
    ties: dict[bytes, dict[Any, int]] = defaultdict(dict)
    for setting, hashed in hashes.items():
        values = _drop_keys(settings[setting], (*ignored, "patience", "min_epochs"))
        ties[hashed.digest()].setdefault(frozenset(values.items()), setting)
    if tied := [list(group.values()) for group in ties.values() if len(group) > 1]:
        numbers = ", ".join(map(str, tied[0][:_LISTED_SETTINGS]))
        names = ", ".join(map(repr, grouping.varied([settings[setting] for setting in tied[0]])))
        more = f", as do {len(tied) - 1:,} more groups of settings" * (len(tied) > 1)
        checks.notice(
            f"settings {numbers}{', ...' * (len(tied[0]) > _LISTED_SETTINGS)} tie exactly in every "
            f"epoch{more}, so their scores do not rank them. Either {names} has no effect at these "
            "values, or the scores do not measure it: they leave out the penalties"
        )


def _drop_keys(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
