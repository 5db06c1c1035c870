"""The hierarchical softmax: a class's probability is that of the turns that lead to it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreg import checks
from jreg.losses.base import Loss
from jreg.losses.trees import Tree
from jreg.metrics import Metric, accuracy
from jreg.numerics import safe_log, widened


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NodeLogits:
    """features · vectorsᵀ + bias, [row, node], but not yet computed.

    The hierarchical loss computes only the few that it needs. `jnp.asarray` computes them all.
    """

    features: jax.Array  # [row, feature]
    vectors: jax.Array  # [node, feature]
    bias: jax.Array  # [node]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.features.shape[:-1], len(self.vectors)

    def __jax_array__(self) -> jax.Array:
        return self.features @ self.vectors.T + jnp.broadcast_to(self.bias, self.shape)

    def take(self, nodes: jax.Array) -> jax.Array:
        """The logits of some nodes [row, k] for each row."""
        vectors, bias = (jnp.take(a, nodes, axis=0, mode="clip") for a in (self.vectors, self.bias))
        return (vectors * self.features[..., None, :]).sum(-1) + bias


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Hierarchical(Loss):
    """What `hierarchical` returns: a loss that also gives exact probabilities and the top k."""

    tree: Tree

    def log_probabilities(self, outputs: Any) -> jax.Array:
        """log p [row, class], for node logits [row, node]."""
        return _log_probabilities(self.tree, outputs)

    def top_k(self, outputs: Any, k: int) -> tuple[jax.Array, jax.Array]:
        """The probabilities and labels [row, k] of the k likeliest classes, out of all of them."""
        checks.count("k", k)
        if k > self.tree.classes:
            raise ValueError(f"k is {k}, but there are only {self.tree.classes} classes")
        best, labels = jax.lax.top_k(self.log_probabilities(outputs), k)
        return jnp.exp(best), labels


def hierarchical(tree: Tree) -> Hierarchical:
    """-Σ_v log σ(±z_v), over the nodes v on the way to the label, with + for a second branch.

    Takes logits z [row, tree.nodes] and labels [row]; gives [row]. If z is a `NodeLogits`, a row
    costs the tree's depth, not its size. The link gives probabilities [row, class].
    Source: Morin and Bengio 2005.
    """
    if not isinstance(tree, Tree):
        raise ValueError("tree must come from Tree.balanced, Tree.huffman or Tree.nested")

    def link(outputs: Any) -> jax.Array:
        return jnp.exp(_log_probabilities(tree, outputs))

    return Hierarchical(
        lambda outputs, labels: _loss(tree, outputs, labels),
        link,
        lambda probabilities: _node_logits(tree, probabilities),
        {"accuracy": Metric(accuracy, True, link)},
        tree=tree,
    )


def _loss(tree: Tree, outputs: Any, labels: jax.Array) -> jax.Array:
    outputs = _checked(tree, outputs)
    checks.label_per_row(outputs.shape, np.shape(labels))
    checks.labels(labels, tree.classes)
    labels = jnp.asarray(labels, jnp.int32)

    def climb(branch: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        return jnp.asarray(tree.node_branch)[jnp.maximum(branch, 0) // 2], branch

    branches = jax.lax.scan(climb, jnp.asarray(tree.class_branch)[labels], length=tree.depth)[1]
    branches = jnp.moveaxis(branches, 0, -1)
    nodes = jnp.maximum(branches, 0) // 2  # past the root, these repeat it and don't count
    if isinstance(outputs, NodeLogits):
        logits = widened(outputs.take(nodes))
    else:
        logits = widened(jnp.take_along_axis(outputs, nodes, axis=-1))
    turns = jnp.where(branches < 0, 0, jnp.where(branches % 2, logits, -logits))
    losses = -jax.nn.log_sigmoid(turns).sum(-1, where=branches >= 0)
    return jnp.where((labels >= 0) & (labels < tree.classes), losses, jnp.nan)


def _log_probabilities(tree: Tree, outputs: Any) -> jax.Array:
    outputs = widened(_checked(tree, outputs))
    logits = outputs.reshape(-1, tree.nodes).T
    turns = jax.nn.log_sigmoid(jnp.stack([-logits, logits], axis=1))
    return _path_sums(tree, turns).T.reshape(*outputs.shape[:-1], -1)


def _node_logits(tree: Tree, probabilities: jax.Array) -> jax.Array:
    """The logits that give these probabilities: the log odds of each node's two subtrees."""
    columns = probabilities.reshape(-1, tree.classes).T
    turns = jax.ShapeDtypeStruct((tree.nodes, 2, columns.shape[1]), columns.dtype)
    # Summing down the paths has as its transpose summing up the subtrees.
    (masses,) = jax.linear_transpose(functools.partial(_path_sums, tree), turns)(columns)
    return (safe_log(masses[:, 1]) - safe_log(masses[:, 0])).T.reshape(
        *probabilities.shape[:-1], -1
    )


def _path_sums(tree: Tree, turns: jax.Array) -> jax.Array:
    """The sum of `turns` [node, 2, row] over the way to each class: [class, row]."""
    rows = turns.shape[-1]
    sums = [turns[0]]
    for above, first, last in zip(tree.levels, tree.levels[1:], tree.levels[2:], strict=False):
        reached = sums[-1][tree.node_branch[first:last] - 2 * above]
        sums.append((reached[:, None] + turns[first:last]).reshape(-1, rows))
    return jnp.concatenate(sums)[tree.class_branch]


def _checked(tree: Tree, outputs: Any) -> Any:
    outputs = outputs if isinstance(outputs, NodeLogits) else jnp.asarray(outputs)
    if outputs.shape[-1:] != (tree.nodes,):
        raise ValueError(
            f"a tree of {tree.classes} classes needs outputs [row, {tree.nodes}], one per node, "
            f"but they have shape {outputs.shape}"
        )
    return outputs
