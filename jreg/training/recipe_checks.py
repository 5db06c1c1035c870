"""Checks that a traced recipe applies its methods as it says: modes, and scores per row."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jreg import checks
from jreg.metrics import DatasetMetric, ModelMetric
from jreg.models import modes
from jreg.training import tracing
from jreg.training.network import DATASET_METRIC_USAGE, Network, as_floats
from jreg.training.recipe import Recipe

_TEST_ROWS = 32


def find_mode_faults(network: Network) -> list[str]:
    """A sentence for each way in which the model's training or evaluation mode is wrong."""
    faults = []
    if network.forward(network.schema.x_dtype).used_arguments[2]:
        paths = _list_paths(network, False, "dropout", active=True)
        faults.append(f"the model draws random numbers in evaluation{paths and f', in {paths}'}")
    if paths := _list_paths(network, False, "batch normalisation", active=True):
        faults.append(f"{paths} uses the batch's statistics in evaluation")
    if paths := _list_paths(network, True, "dropout", active=False):
        faults.append(f"{paths} never draws a dropout mask in training")
    return faults


def has_frozen_statistics(network: Network) -> bool:
    """Whether the model has batch normalisation, and none of it is updated in training."""
    list_paths = functools.partial(_list_paths, network, True, "batch normalisation")
    return bool(list_paths(active=False)) and not list_paths(active=True)


def check_modes(network: Network) -> None:
    """Refuse a model with any of `find_mode_faults`, unless its recipe allows them."""
    if network.structure.example.check_modes and (faults := find_mode_faults(network)):
        raise ValueError(
            f"{'; '.join(faults)}: give __call__ a mode flag ({', '.join(modes.FLAGS)}) and pass "
            "it on to each layer. If this is intended, use Recipe(check_modes=False)"
        )


def check_row_independence(network: Network, y: np.ndarray) -> None:
    """Refuse a metric whose value for a row depends on other rows, and note such a loss."""
    scores = network.structure.example.scores
    names = tuple(name for name, score in scores.items() if not _needs_no_test(score))
    if not names:
        return
    targets = y[np.linspace(0, len(y) - 1, _TEST_ROWS).astype(int)]
    outputs = tracing.shapes(network.outputs, _TEST_ROWS)
    compute = network.structure.freeze(functools.partial(_compute_scores, names), outputs, targets)
    program = tracing.lower(compute.__call__, *compute.arguments)
    floats = as_floats(network.structure.values)
    coupled = _find_coupled_scores(functools.partial(program, floats), outputs, targets, y)
    if metrics := [name for name in names if name in coupled and name != "loss"]:
        raise ValueError(
            f"the metric {metrics[0]} gives a value per row that depends on other rows, so it "
            f"would see chunks and padding: use {DATASET_METRIC_USAGE}"
        )
    if coupled:
        checks.notice(
            "the loss of a row depends on other rows, so its value depends on the batch size and "
            "on padding. To rank settings by a score of all rows, monitor a DatasetMetric"
        )


def _find_coupled_scores(
    compute: Callable[..., Any], like: Any, targets: np.ndarray, y: np.ndarray
) -> set[str]:
    """The scores that change for some rows when only the other rows change."""
    rng, coupled = np.random.default_rng(0), set()
    sums = y.reshape(len(y), -1).sum(1)
    for draw in (rng.standard_normal, rng.random):  # as logits, and as probabilities
        outputs, others = draw(like.shape), draw(like.shape)
        before = compute(outputs.astype(like.dtype), targets)
        for parity, target in enumerate((y[sums.argmin()], y[sums.argmax()])):
            kept = np.arange(len(targets)) % 2 == parity
            new_outputs, new_targets = outputs.copy(), targets.copy()
            new_outputs[~kept], new_targets[~kept] = others[~kept], target
            for name, after in compute(new_outputs.astype(like.dtype), new_targets).items():
                old, new = (np.asarray(column, float)[kept] for column in (before[name], after))
                if not np.allclose(old, new, rtol=1e-5, atol=0, equal_nan=True):
                    coupled.add(name)
    return coupled


def _compute_scores(names: Any, recipe: Recipe, outputs: jax.Array, y: jax.Array) -> Any:
    return {name: recipe.scores[name](outputs, y) for name in names}


def _needs_no_test(score: Any) -> bool:
    """Whether it is no function of rows, or is jreg's own and wraps no function of a user's."""
    if isinstance(score, DatasetMetric | ModelMetric):
        return True
    function = getattr(score, "function", score)
    is_own = getattr(function, "__module__", "").startswith(
        ("jreg.losses.", "jreg.metrics", "jreg.standard.")
    )
    return is_own and "per_member" not in getattr(function, "__qualname__", "")


def _list_paths(network: Network, train: bool, kind: str, active: bool) -> str:
    """The layers of one kind that are active in some call in this mode, or in none."""
    calls = [layer for layer in network.layers[train] if layer.kind == kind]
    active_paths = {layer.path for layer in calls if layer.active}
    paths = dict.fromkeys(layer.path for layer in calls if (layer.path in active_paths) == active)
    return ", ".join(list(paths)[:3]) + f" and {len(paths) - 3} more" * (len(paths) > 3)
