"""The memory and disk that a population needs, and refusing one that cannot fit."""

import contextlib
import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

from jreg import parallel
from jreg.trainer import Trainer
from jreg.training import plan
from jreg.training.streaming import Streamed


class Needs(NamedTuple):
    """In bytes. These are floors: JAX itself and a step's temporaries come on top."""

    data: int
    kept: int  # the weights of the members that have ended
    history: int
    member: int  # the largest one, while it trains
    tiles: int  # all that train at once on a device

    def host(self, saving: bool) -> int:
        """Saving holds two more copies of the weights."""
        return self.data + self.history + self.kept * (3 if saving else 1) + self.member


def needs(trainer: Trainer, members: int) -> Needs:
    """For so many `members` like those that the trainer has, or for its share of them."""
    session, enrolled = trainer.session, len(trainer.population)
    members = math.ceil(members / (1 if session.together else session.share[1]))
    weights = history = largest = tiles = 0
    for epoch, group in session.groups(range(enrolled)).items():
        weights += len(group) * _bytes(epoch.initialize.results) * (1 + trainer.snapshots)
        options = (session.entries[member].cast.options for member in group)
        epochs = sum(
            min(own.epochs, own.min_epochs + (own.patience or own.epochs)) for own in options
        )
        history += 4 * len(session.columns(group[0])) * epochs
        own = 2 * _bytes(epoch.state)  # with its gradients and its next state
        chosen = plan.choose(epoch, math.ceil(len(group) * members / enrolled), _bytes(epoch.state))
        at_once = chosen.widths[0] * (chosen.threads if parallel.on_cpu() else 1)
        largest, tiles = max(largest, own), max(tiles, own * min(at_once, members))
    kept = weights * min(members, trainer.keep or members) // enrolled
    return Needs(_bytes(session.data), kept, history * members // enrolled, largest, tiles)


def check(trainer: Trainer, members: int, folder: Path | None = None) -> None:
    """Refuse what is sure to run out of memory, or of room in the folder."""
    wanted, keep = needs(trainer, members), "keep only the best members' weights, with keep"
    stream = "give the inputs as a memory-mapped array"
    limits = {"memory": (wanted.host(folder is not None), memory())}
    if not parallel.on_cpu():
        limits["device memory"] = wanted.data + wanted.member, parallel.device_memory()[0]
    if folder is not None:
        nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
        held = sum(path.stat().st_size for path in folder.glob("checkpoint/*/*.safetensors"))
        limits[f"disk in {folder}"] = 2 * wanted.kept, shutil.disk_usage(nearest).free + held
    for name, (least, most) in limits.items():
        if least > most:
            sizes = {
                keep: wanted.kept * (name != "device memory"),
                "use a smaller model": wanted.member,
                stream: wanted.data,
            }
            raise MemoryError(
                f"this needs at least {in_words(least)} of {name}, but there are {in_words(most)}: "
                f"{keep if name.startswith('disk') else max(sizes, key=sizes.__getitem__)}"
            )


def memory() -> int:
    """The machine's bytes, or fewer if a container or a scheduler limits this process."""
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError, IndexError):
        group = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
        given = (Path("/sys/fs/cgroup", path, "memory.max") for path in (group, *group.parents))
        texts = [path.read_text().strip() for path in given if path.exists()]
        limits += map(int, filter(str.isdigit, texts))
    return min(limits)


def in_words(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def _bytes(tree: Any) -> int:
    held = (leaf for leaf in jax.tree.leaves(tree) if not isinstance(leaf, Streamed))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in held)
