"""What is known about a run apart from its weights, and its form in a run's folder."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jreg import storage
from jreg.data.encoding import Encoding
from jreg.statistics import RowSamples
from jreg.training import dataset
from jreg.training.casting import Options
from jreg.training.dataset import Schema
from jreg.training.population import Member, Population, population
from jreg.training.result import STATUSES

_SAMPLES = "valid_samples/"
_PLAIN = (  # fields that JSON holds as they are
    *("config", "built_in", "call", "rows", "valid_rows", "resample", "snapshots"),
    *("ranked_by", "sign", "signs", "search", "refit", "shared", "keep", "valid_weights", "traces"),
)


@dataclasses.dataclass(frozen=True)
class Record:
    population: Population
    resample: str  # in words
    options: Options
    snapshots: int
    given: tuple[str, ...]  # which of sample_weight, extras and init `fit` had
    schema: Schema
    encoding: Encoding
    built_in: bool  # whether the recipe is jreg's own
    config: Mapping[str, Any] | None
    call: str | None  # a hash of all that decided the result, if `fit` was given `out`
    rows: str | None  # a hash of the training rows, once the run has been saved
    valid_rows: str | None  # likewise for `valid`, if that was given
    ranked_by: str
    sign: int  # -1 if higher ranks first
    signs: Mapping[str, int]  # likewise for the loss and each metric whose direction is known
    scores: tuple[str, ...]  # the columns of `history`
    # A row per member:
    sizes: np.ndarray  # the training rows from which `h` counts the steps
    status: np.ndarray
    epochs: np.ndarray  # trained
    best_epoch: np.ndarray
    # A row per member and epoch:
    history: np.ndarray
    # A bit per training row, for each (seed, fold):
    held_out: Mapping[tuple[int, int], np.ndarray]
    notes: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # for `members`
    search: Mapping[str, Any] | None = None  # its space, its method and its trials
    refit: str | None = None  # its strategy
    keep: int | None = None  # how many members have weights, if not all
    # If it was trained in a folder, what `identity` says of all its members, and of each:
    shared: Mapping[str, Any] | None = None
    keys: Sequence[str] = ()
    valid_weights: str | None = None  # a hash of the weights of `valid`, unless they are all 1
    # The "environment" that the recipe was traced in, and the digests of its "structures".
    traces: Mapping[str, Any] | None = None
    structure_index: np.ndarray | None = None  # [member]: into those structures
    valid_samples: RowSamples | None = None  # once it has been saved, if it has several seeds

    @property
    def reported(self) -> list[str]:
        """The first of `scores`, which members and settings have too. The rest are probes."""
        return [name for name in self.scores if name.startswith(("train_", "valid_"))]

    def origin(self, x: np.ndarray, y: np.ndarray) -> str | None:
        """ "valid" or "train", if these are exactly those rows."""
        if self.valid_rows and self.valid_rows == dataset.digest((x, y)):
            return "valid"
        unweighted = x, y, np.ones(len(x), np.float32)
        return "train" if self.rows and self.rows == dataset.digest(unweighted) else None

    def of_settings(self, settings: Sequence[int]) -> tuple[Record, list[int]]:
        """The record of some settings, numbered anew, and the old numbers of their members."""
        old, numbers = self.population, {setting: new for new, setting in enumerate(settings)}
        kept = np.array([member.setting in numbers for member in old])
        members = tuple(m._replace(setting=numbers[m.setting]) for m in old if m.setting in numbers)
        chosen = tuple(old.settings[setting] for setting in settings)
        static = tuple(name for name in old.static if any(name in setting for setting in chosen))
        each: Any = {n: getattr(self, n)[kept] for n in ("sizes", "status", "epochs", "best_epoch")}
        if self.structure_index is not None:
            each["structure_index"] = self.structure_index[kept]
        each["valid_samples"] = self.valid_samples and self.valid_samples.take(kept)
        record = dataclasses.replace(
            self,
            population=Population(chosen, members, old.resample, static),
            history=self.history[np.repeat(kept, self.epochs)],
            notes={name: note[kept] for name, note in self.notes.items()},
            **each,
        )
        return record, np.flatnonzero(kept).tolist()

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The manifest and the arrays that `restored` takes."""
        manifest = {
            **{name: getattr(self, name) for name in _PLAIN},
            "options": dataclasses.asdict(self.options),
            "given": self.given,
            "scores": self.scores,
            "notes": list(self.notes),
            "static": self.population.static,
            "settings": self.population.settings,
            "schema": self.schema._asdict(),
            "encoding": dataclasses.asdict(self.encoding),
        }
        arrays = {
            "members": np.array(self.population.members),
            "sizes": self.sizes,
            "status": np.array([STATUSES.index(status) for status in self.status]),
            "epochs": self.epochs,
            "best_epoch": self.best_epoch,
            "history": self.history,
            "keys": np.frombuffer(bytes.fromhex("".join(self.keys)), np.uint8).reshape(-1, 16),
        }
        if self.structure_index is not None:
            arrays["structure_index"] = self.structure_index
        if self.valid_samples:
            manifest["valid_samples"], samples = self.valid_samples.to_stored()
            arrays |= {_SAMPLES + name: array for name, array in samples.items()}
        if self.held_out:
            arrays["held_out_splits"] = np.array(list(self.held_out))
            arrays["held_out"] = np.array(list(self.held_out.values()))
        return manifest, arrays | {f"notes/{k}": note for k, note in self.notes.items()}

    @classmethod
    def restored(cls, manifest: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Record:
        members = tuple(Member(*row) for row in arrays["members"].tolist())
        settings = population(manifest["settings"], static=manifest["static"])
        schema = {k: v if isinstance(v, str) else tuple(v) for k, v in manifest["schema"].items()}
        if manifest["format"] < 4:  # which has an array for each seed and fold
            names = {(seed, fold): f"held_out/{seed}/{fold}" for _, seed, fold in members}
            held_out = {pair: arrays[name] for pair, name in names.items() if name in arrays}
        else:
            pairs = arrays["held_out_splits"].tolist() if "held_out" in arrays else []
            held_out = dict(zip(map(tuple, pairs), arrays.get("held_out", ()), strict=True))
        fields = manifest.get("valid_samples")
        samples = {n.removeprefix(_SAMPLES): a for n, a in arrays.items() if n.startswith(_SAMPLES)}
        return cls(
            valid_samples=fields and RowSamples.from_stored(fields, samples),
            population=dataclasses.replace(settings, members=members),
            options=Options(**manifest["options"]),
            schema=Schema._make(schema[name] for name in Schema._fields),
            encoding=Encoding(**manifest["encoding"]),
            **{name: manifest[name] for name in _PLAIN},
            given=tuple(manifest["given"]),
            notes={name: arrays[f"notes/{name}"] for name in manifest["notes"]},
            keys=[key.tobytes().hex() for key in arrays.get("keys", ())],
            scores=tuple(manifest["scores"]),
            sizes=arrays["sizes"],
            status=np.array(STATUSES)[arrays["status"]],
            epochs=arrays["epochs"],
            best_epoch=arrays["best_epoch"],
            history=arrays["history"],
            held_out=held_out,
            structure_index=arrays.get("structure_index"),
        )


def read(folder: Path) -> tuple[Record, dict[str, np.ndarray]]:
    """The record in a run's folder, and all the arrays that were saved with it."""
    manifest = storage.read_manifest(folder)
    arrays = storage.read_arrays(storage.verified(folder, storage.RECORDS))
    try:
        return Record.restored(manifest, arrays), arrays
    except (KeyError, TypeError, IndexError) as error:
        raise ValueError(f"the run in {folder} is damaged: {error!r}") from None
