"""What must be the same for a call to go on from what a folder holds."""

import dataclasses
import functools
import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from jreg import hashing, storage
from jreg.trainer import Trainer
from jreg.training import dataset, tracing

_HASHED = ("training rows", "validation rows", "scaling or labels", "search")
_GROUPS = "groups of rows"


class Keys:
    """Each member's key, which is the same in any process, on any device and in any population.

    Its first half hashes the member's setting, seed and fold, and its second what it computes.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._seen = trainer, Counter[str]()
        self._keys: list[str] = []
        self._initial_digests: dict[int, str] = {}

    def __getitem__(self, member: int) -> str:
        while member >= len(self._keys):
            self._keys.append(self._compute_key(len(self._keys)))
        return self._keys[member]

    def all(self) -> list[str]:
        return [self[member] for member in range(len(self._trainer.population))]

    def _compute_key(self, member: int) -> str:
        population, session = self._trainer.population, self._trainer.session
        (setting, seed, fold), entry = population.members[member], session.entries[member]
        values = sorted(population.settings[setting].items())
        name = _hash_text(_format_literal((values, seed, fold)))
        self._seen[name] += 1  # a population may have one setting twice
        if id(entry.initial) not in self._initial_digests:
            self._initial_digests[id(entry.initial)] = dataset.digest(entry.initial)
        computation = (
            session.epochs[member].digest.hex,
            *entry.cast.network.digests.values(),
            self._trainer.splits.digests.get((seed, fold), ""),
            self._initial_digests[id(entry.initial)],
            f"{entry.min_epochs} {entry.total_steps}",
        )
        halves = f"('{name}', {self._seen[name]})", " ".join(computation)
        return "".join(storage.get_member_name(_hash_text(half)) for half in halves)


class Identity:
    """A call of `fit` or `tune`. For a search, `trainer` has members that stand for all.

    Attributes:
        shared: all that decides every member's result, by the names that an error would use.
        call: a digest of that and of the keys.
        exact: whether those cover everything. They cannot cover Python callbacks.
    """

    def __init__(self, trainer: Trainer, search: Sequence[Any]) -> None:
        self._trainer, self._search, self.keys = trainer, search, Keys(trainer)
        options = dataclasses.asdict(trainer.options) | {"snapshots": trainer.snapshots}
        options |= {"keep": trainer.keep}
        self._options = json.loads(json.dumps(options, default=lambda number: number.item()))
        self._data_digests = list(map(dataset.digest, trainer.session.data))
        searched = hashing.hash_value([_describe_strategy(part) for part in search])
        digests = *self._data_digests, hashing.hash_value(vars(trainer.encoding)).hex, searched.hex
        hashed = dict(zip(_HASHED, digests, strict=True))
        hashed[_GROUPS] = dataset.digest(trainer.groups)
        self.shared = self._options | tracing.get_numeric_settings() | hashed
        self.call = hashing.hash_value((self.shared, "".join(self.keys.all()))).hex
        self.exact = searched.exact and all(e.digest.exact for e in set(trainer.session.epochs))

    def find_difference(
        self, shared: Mapping[str, Any] | None, keys: Sequence[str], versions: Mapping[str, str]
    ) -> str | None:
        """Why this call cannot go on from a run or a checkpoint that has these, if it cannot."""
        if not shared:
            return "not made by this same call"
        saved = {"min_epochs": 0, **shared}
        for name, value in (self._format_3_shared if is_format_3(shared) else self.shared).items():
            if (had := saved.get(name)) != value:
                if name == "search":
                    return "from another search, or none"
                return (
                    f"with other {name}"
                    if name in (*_HASHED, _GROUPS)
                    else f"with {name} = {had}, not {value}"
                )
        own = self.keys.all()
        if missing := set(map(storage.get_member_name, keys)) - set(
            map(storage.get_member_name, own)
        ):
            return f"with {len(missing):,} members whose settings or seeds this one lacks"
        return None if is_format_3(shared) or set(keys) <= set(own) else describe_change(versions)

    @functools.cached_property
    def _format_3_shared(self) -> dict[str, Any]:
        """`shared` as format 3 computed it, from the `repr` of the encoding and the search."""
        search = tuple(map(_name_optuna_objects, self._search))
        digests = *self._data_digests, *map(_hash_text, map(repr, (self._trainer.encoding, search)))
        resample = {"resample": repr(self._trainer.population.resample)}
        return self._options | resample | dict(zip(_HASHED, digests, strict=True))


def is_format_3(shared: Mapping[str, Any] | None) -> bool:
    """Whether `shared` was saved with keys whose second halves hash compiler text."""
    return "resample" in (shared or ())


def describe_change(versions: Mapping[str, str]) -> str:
    """Why keys that were saved under `versions` may differ in their second halves."""
    changed = [f"{n} {versions[n]}" for n, own in storage.versions().items() if versions[n] != own]
    hint = f", perhaps because it had {' and '.join(changed)}" if changed else ""
    return f"whose recipe, folds or init computed something else{hint}"


def _describe_strategy(part: Any) -> Any:
    """A search strategy by its name and its options, less those that do not affect the result."""
    if not dataclasses.is_dataclass(part):
        return part
    options = {f.name: getattr(part, f.name) for f in dataclasses.fields(part) if f.compare}
    return part.name, options  # type: ignore[union-attr]


def _name_optuna_objects(part: Any) -> Any:
    objects = {name: getattr(part, name, None) for name in ("sampler", "prune")}
    names = {
        n: type(own).__name__ for n, own in objects.items() if not isinstance(own, bool | None)
    }
    return dataclasses.replace(part, **names) if names else part


def _format_literal(value: Any) -> str:
    """Python's literal syntax for built-in scalars, lists and tuples, whatever their subclass."""
    if isinstance(value, list | tuple):
        items = ", ".join(map(_format_literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    base: Any = next(t for t in (bool, int, float, str, type(None)) if isinstance(value, t))
    return base.__repr__(value)


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
