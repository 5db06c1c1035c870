"""A run's folder. docs/runs.md describes the format. Nothing in it is pickled or imported."""

import functools
import os
from collections import defaultdict
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from jreg import files, locking
from jreg.training import stacking, tracing

FORMAT, _FIRST_SEALED = 4, 3
MANIFEST, WEIGHTS, RECORDS = "run.json", "weights.safetensors", "records.safetensors"
MEMBERS, HISTORY = "members.csv", "history.csv"
REPORT, FINDINGS, STUDY = "report.html", "report.json", "study.db"
TABLE = "table.json"
FILES = (MANIFEST, WEIGHTS, RECORDS, MEMBERS, HISTORY, REPORT, FINDINGS, STUDY, TABLE)
CHECKPOINT, PLAN = "checkpoint", "plan.json"
_NAME_DIGITS = 16  # of a key's 32 say which member it is, and the rest what it computes
_PACKAGES = ("jreg", "jax", "jaxlib", "flax", "optax")
_ADDED_IN_FORMAT_4: Mapping[str, Any] = {"valid_weights": None, "traces": None}

Arrays = Mapping[str, np.ndarray]


def versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in _PACKAGES}


def get_environment() -> dict[str, Any]:
    """All that, besides a recipe, decides the jaxprs that it traces to."""
    return versions() | {"jreg source": _hash_source()} | tracing.get_numeric_settings()


def get_member_name(key: str) -> str:
    """The half of a member's key that hashes its setting, seed and fold."""
    return key[:_NAME_DIGITS]


def holds_run(folder: Path) -> bool:
    return files.locate(folder, MANIFEST).is_file()


def holds_table_model(folder: Path) -> bool:
    return files.locate(folder, TABLE).is_file()


def check_free(folder: Path) -> None:
    """Refuse a folder in which a run would replace something."""
    if holds_run(folder) or (folder / CHECKPOINT / PLAN).exists():
        raise FileExistsError(f"{folder} holds another run: choose a new folder")

    def is_debris(path: Path) -> bool:  # of a process that died before it had saved anything
        if path.name == CHECKPOINT and path.is_dir():
            return all(
                p.name.removesuffix(locking.LEASE_SUFFIX) == "lock"
                or files.is_draft(p)
                or p.is_dir()
                for p in path.rglob("*")
            )
        return files.is_draft(path) or path.name.startswith(locking.DIRECTORY_LOCK)

    if folder.exists() and (folder.is_file() or not all(map(is_debris, folder.iterdir()))):
        raise FileExistsError(f"{folder} is not an empty folder: choose a new one")


def reserve(folder: Path) -> None:
    """Make sure that a run can be written to `folder` without replacing anything."""
    check_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is not writable")


def write(
    folder: Path,
    manifest: Mapping[str, Any],
    weights: Arrays,
    records: Arrays,
    tables: Mapping[str, bytes],
    replace: bool = False,
) -> None:
    """Write a whole run or nothing.

    A run that it is to `replace` stays whole until then, and the caller holds the folder's lock.
    """
    contents = {WEIGHTS: stacking.serialize_arrays(weights)}
    contents |= {RECORDS: stacking.serialize_arrays(records), **tables}
    sums = {name: files.checksum(content) for name, content in contents.items()}
    contents[MANIFEST] = as_json({"versions": versions(), **manifest, "checksums": sums})
    if not replace:
        check_free(folder)
        with locking.lock_directory(folder):
            reserve(folder)
            files.write_together(folder, contents)
        return
    check_replaceable(folder)
    for name in (REPORT, FINDINGS) if holds_run(folder) else ():
        if not is_foreign_report(folder / name):
            (folder / name).unlink(missing_ok=True)
    files.write_together(folder, contents)


def check_replaceable(folder: Path) -> None:
    """Refuse a folder in which writing a run would replace a file that jreg did not write so."""
    sums = read_manifest(folder)["checksums"] if holds_run(folder) else None
    for name in (MEMBERS, HISTORY) if sums is not None else (MEMBERS, HISTORY, WEIGHTS, RECORDS):
        if (path := files.locate(folder, name)).exists():
            actual = files.checksum(path.read_bytes())
            if sums is None or sums.get(name, actual) != actual:  # format 3 has no sums of tables
                raise FileExistsError(
                    f"{path} is not as jreg wrote it, and would be replaced: rename it, and make "
                    "the same call again"
                )


def get_report_path(folder: Path) -> Path:
    """The path of a run's own report, which must not be a file of the user's."""
    if is_foreign_report(path := folder / REPORT):
        raise FileExistsError(f"{path} was not written by jreg: rename it, or name another file")
    return path


def is_foreign_report(path: Path) -> bool:
    """Whether a `report.html` or `report.json` exists that jreg did not write."""
    if not path.exists():
        return False
    with open(path, "rb") as file:
        start = file.read(1024)
    return b"<title>jreg report</title>" not in start and not start.startswith(b'{"options": {')


def as_json(fields: Mapping[str, Any]) -> bytes:
    """With the format and a checksum."""
    return files.sealed({"format": FORMAT, **fields})


def read_json(path: Path) -> dict[str, Any]:
    return files.unsealed(path, FORMAT, _FIRST_SEALED)


def read_manifest(folder: Path) -> dict[str, Any]:
    if (folder / CHECKPOINT / PLAN).exists() and not holds_run(folder):
        raise FileNotFoundError(
            f"the run in {folder} is not finished: make the same call again, or merge its shards"
        )
    if not holds_run(folder):
        raise FileNotFoundError(f"there is no run in {folder}: {folder / MANIFEST} is missing")
    manifest = read_json(files.locate(folder, MANIFEST))
    manifest = _from_format_1(manifest) if manifest["format"] == 1 else manifest
    return {"checksums": {}, "shared": None, "keep": None, **_ADDED_IN_FORMAT_4, **manifest}


def verified(folder: Path, name: str) -> Path:
    """The path of one of a run's files, which is as it was saved."""
    path, sums = files.locate(folder, name), read_manifest(folder)["checksums"]
    if name in sums:
        files.verify(path, sums[name])
    return path


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        return stacking.deserialize_arrays(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def read_weights(folder: Path) -> stacking.StackedTrees:
    """Each member's variables, under epoch 0, and its snapshots."""
    arrays = read_arrays(verified(folder, WEIGHTS))
    if read_manifest(folder)["format"] < 4:
        arrays = _stack_format_3_weights(arrays)
    return stacking.StackedTrees("variables", arrays)


def _stack_format_3_weights(arrays: Arrays) -> dict[str, np.ndarray]:
    """Formats 1 to 3 have an array per member and leaf: `MEMBER/...` or `MEMBER@EPOCH/...`."""
    trees: dict[tuple[int, int], dict[str, np.ndarray]] = defaultdict(dict)
    for name, leaf in arrays.items():
        owner, _, path = name.partition("/")
        member, _, epoch = owner.partition("@")
        trees[int(member), int(epoch or 0)][path] = leaf
    return stacking.stack_trees("variables", ((*owner, tree) for owner, tree in trees.items()))


def _from_format_1(manifest: Mapping[str, Any]) -> dict[str, Any]:
    ranked = str(manifest.get("ranked_by")).partition("_")[2]
    signs = {"exact_match": -1, ranked: manifest.get("sign")}  # other names tell their own
    nothing = dict.fromkeys(("valid_rows", "search", "refit"))
    return {"snapshots": 0, "given": [], "notes": [], "signs": signs, **nothing, **manifest}


@functools.cache
def _hash_source() -> str:
    """Installs from different commits may have one version number."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return files.checksum(b"".join(path.read_bytes() for path in paths))[:12]
