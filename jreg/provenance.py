"""Recording what a run's recipe computed, and checking that a recipe still computes that."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jreg import checks, standard, storage
from jreg.record import Record
from jreg.training import tracing
from jreg.training.casting import Cast
from jreg.training.epoch import Data, Epoch, Layout
from jreg.training.network import Network
from jreg.training.recipe import Batch
from jreg.training.session import Session


def describe_traces(session: Session) -> dict[str, Any]:
    """The fields `traces` and `structure_index` of a record."""
    indices: dict[tuple[Network, Epoch], int] = {}
    pairs = zip((entry.cast.network for entry in session.entries), session.epochs, strict=True)
    structure_index = np.array([indices.setdefault(pair, len(indices)) for pair in pairs], np.int32)
    structures = [
        network.digests | {"training": epoch.training_digest, "batch_size": epoch.layout.batch_size}
        for network, epoch in indices
    ]
    traces = {"environment": storage.get_environment(), "structures": structures}
    return {"traces": traces, "structure_index": structure_index}


def check_predictions(record: Record, casts: Sequence[Cast]) -> None:
    """Refuse a recipe whose predictions differ from the run's, and note other scores."""
    changed = set()
    for network, saved in _iterate_structures(record, casts):
        changed |= {name for name, digest in network.digests.items() if saved[name] != digest}
    if "predictions" in changed:
        remedy = "pass the recipe that it was trained with, or check_recipe=False"
        _refuse(record, "model or link", remedy)
    elif changed:
        checks.notice(
            "this recipe's loss, metrics or training-mode dropout do not trace to those that the "
            "run was trained with, so new scores may not be comparable with the saved ones"
        )


def check_training(record: Record, casts: Sequence[Cast], train: Batch) -> None:
    """Refuse a recipe whose training step differs from the run's, on rows like `train`."""

    def is_changed(network: Network, saved: Mapping[str, Any]) -> bool:
        epoch = Epoch.trace(network, Data(train, None), Layout(1, saved["batch_size"], 0), 0, 1)
        return epoch.training_digest != saved["training"]

    if any([is_changed(*structure) for structure in _iterate_structures(record, casts)]):  # noqa: C419
        remedy = "restore the recipe, or use fit(init=run) to train with the new one"
        _refuse(record, "training step", remedy)


def _iterate_structures(
    record: Record, casts: Sequence[Cast]
) -> Iterator[tuple[Network, Mapping[str, Any]]]:
    """Each saved structure with its network. The caller's loop runs under the saved settings."""
    if record.traces is None or record.structure_index is None:  # formats 1 to 3
        return
    environment, current = record.traces["environment"], tracing.get_numeric_settings()
    changed = [name for name, value in current.items() if environment[name] != value]
    with contextlib.ExitStack() as stack:
        for name in changed:
            setting: Callable[[Any], Any] = getattr(jax, name.removeprefix("jax_"))
            stack.enter_context(setting(environment[name]))
        for index, member in zip(
            *np.unique(record.structure_index, return_index=True), strict=True
        ):
            network = casts[int(member)].network
            if network.structure.recipe not in (standard.recipe, standard.table_recipe):
                network = Network(network.structure, network.schema) if changed else network
                yield network, record.traces["structures"][index]


def _refuse(record: Record, part: str, remedy: str) -> None:
    """Raise, unless an upgrade may explain the difference: a saved run must still open."""
    assert record.traces is not None
    saved, numeric = record.traces["environment"], tracing.get_numeric_settings()
    current = storage.get_environment().items()
    upgraded = [f"{n} {saved.get(n)}" for n, v in current if saved.get(n) != v and n not in numeric]
    if not upgraded:
        raise ValueError(
            f"this recipe's {part} computes something else than it did in training: {remedy}"
        )
    checks.notice(
        f"this recipe's {part} could not be compared with the run's, which was traced with "
        f"{' and '.join(upgraded)}: make sure that it is the recipe that the run was trained with"
    )
