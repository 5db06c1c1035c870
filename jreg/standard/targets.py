"""The built-in recipe's loss, and what that needs to know of the training targets."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jreg import losses


def learn(h: Mapping[str, Any], y: np.ndarray, classes: Sequence[Any] | None) -> dict[str, Any]:
    """The hyperparameters that `loss` needs from encoded training targets. A run saves them."""
    if h["loss"] == "binned":
        bins = losses.Bins.fit(y, h.get("bins"))
        return {"bin_edges": bins.edges, "bin_values": bins.values}
    if h["loss"] == "hierarchical" and not isinstance(h["tree"], str):
        return {"classes": tuple(classes or ())}
    if (h["loss"], h.get("tree")) == ("hierarchical", "huffman") or _balances(h):
        counts = y.sum(0, dtype=float) if y.ndim > 1 else np.bincount(y, minlength=h["outputs"])
        return {"class_counts": tuple(counts.tolist())}
    return {}


def loss(h: Mapping[str, Any]) -> tuple[losses.Loss, int]:
    """The loss, and the number of outputs that it needs for `h["outputs"]` classes or targets."""
    name, outputs = h["loss"], h["outputs"]
    if name == "cross_entropy" and ("label_smoothing" in h or "class_weights" in h):
        weights = h.get("class_weights")
        if _balances(h):
            counts = np.array(h["class_counts"])
            weights = (counts.mean() / np.where(counts > 0, counts, np.inf)).tolist()
        smoothing = h.get("label_smoothing", 0.0)
        return losses.cross_entropy_with(smoothing=smoothing, class_weights=weights), outputs
    if name == "hierarchical":
        tree = _tree(h["tree"], outputs, h.get("class_counts"), h.get("classes"))
        return losses.hierarchical(tree), tree.nodes
    if name == "binned":
        bins = losses.Bins(h["bin_edges"], h["bin_values"])
        return losses.binned(bins, smoothing=h.get("label_smoothing", 0.0)), len(bins)
    if name == "huber":
        return losses.huber(h["huber_delta"]), outputs
    return getattr(losses, name), 2 * outputs if name == "gaussian" else outputs


def _balances(h: Mapping[str, Any]) -> bool:
    return h["loss"] == "cross_entropy" and h.get("class_weights") == "balanced"


@functools.lru_cache(maxsize=8)
def _tree(kind: Any, outputs: int, counts: Any, classes: Any) -> losses.Tree:
    if kind == "balanced":
        return losses.Tree.balanced(outputs)
    if kind == "huffman":
        return losses.Tree.huffman(counts)
    unplaced = {label: index for index, label in enumerate(classes)}

    def numbered(group: Any) -> Any:
        if isinstance(group, tuple):
            return list(map(numbered, group))
        if group not in unplaced:
            fault = "twice" if group in classes else "which is not a class of the training rows"
            raise ValueError(f"the tree has {group!r}, {fault}")
        return unplaced.pop(group)

    groups = numbered(kind)
    if unplaced:
        raise ValueError(f"the tree lacks the classes {list(unplaced)[:5]}")
    return losses.Tree.nested(groups)
