"""Reading the members in a checkpoint of format 3, which has raw bytes and no leaf names."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jreg.training.epoch import Epoch
from jreg.training.result import Result
from jreg.training.step import PENALTY_PREFIX


def unpack_result(content: bytes, epoch: Epoch) -> Result | None:
    """A member that `epoch` trains, or None if its arrays have other sizes than the saved ones.

    `content` is a line of JSON, then the bytes of the records, the state or variables, and the
    snapshots. The records lack the penalties, which become NaN.
    """
    offset = content.index(b"\n") + 1
    status, best_epoch, ended, shape, form, snapshot_epochs = json.loads(content[:offset])
    variables = epoch.initialize.results
    templates: Mapping[Any, Any] = {"state": epoch.state, "variables": variables, None: None}
    is_saved = [True] * (1 + epoch.score.results.shape[1])
    is_saved += [not name.startswith(PENALTY_PREFIX) for name in epoch.probes]
    template = (
        jax.ShapeDtypeStruct((shape[0], sum(is_saved)), np.float32),
        templates[form],
        [variables] * len(snapshot_epochs),
    )
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(template))
    if shape[1] != sum(is_saved) or offset + size != len(content):
        return None

    def read_array(like: Any) -> np.ndarray:
        nonlocal offset
        array = np.frombuffer(content, like.dtype, like.size, offset).reshape(like.shape)
        offset += array.nbytes
        return array.copy()

    saved_records, tree, snapshots = jax.tree.map(read_array, template)
    records = np.full((shape[0], len(is_saved)), np.nan, np.float32)
    records[:, is_saved] = saved_records
    variables, state = (tree.best, tree) if form == "state" else (tree, None)
    snapshots = dict(zip(snapshot_epochs, snapshots, strict=True))
    return Result(variables, status, best_epoch, records, state, ended, snapshots)
