"""Many members' trees as a few named arrays, so that a file's header does not grow with them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jreg.training import tracing
from jreg.weights import path_name

_DTYPES = {
    **{f"{k}{bits}": np.dtype(f"{k.lower()}{bits // 8}") for k in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BOOL": np.dtype(bool),
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
}


class MismatchError(ValueError):
    """Saved or given leaves do not fit the recipe's model."""


def get_named_leaves(tree: Any) -> dict[str, Any]:
    """A tree's leaves, in order, under names such as `params/Dense_0/kernel`."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def restore_tree(template: Any, leaves: Mapping[str, Any], origin: str) -> Any:
    """`leaves` in the structure of `template`, which they must match one by one."""
    expected = get_named_leaves(template)
    for name in (*expected, *leaves):
        if name not in leaves:
            raise MismatchError(f"the recipe's model has {name}, which {origin} lacks")
        if name not in expected:
            raise MismatchError(f"{origin} has {name}, which the recipe's model lacks")
        actual, own = (f"{leaf.dtype}{list(leaf.shape)}" for leaf in (leaves[name], expected[name]))
        if actual != own:
            raise MismatchError(f"{name} is {actual} in {origin}, but {own} in the recipe's model")
    return jax.tree.unflatten(jax.tree.structure(template), [leaves[name] for name in expected])


def check_storable(name: str, tree: Any) -> None:
    """Refuse a tree that `stack_trees` and `serialize_arrays` could not save whole."""
    leaves = get_named_leaves(tree)
    if len(leaves) != len(jax.tree.leaves(tree)):
        raise ValueError(f"two leaves of {name} have one path, so it cannot be saved: rename one")
    for path, leaf in leaves.items():
        if leaf.dtype not in _DTYPES.values():
            raise ValueError(f"{path} in {name} has dtype {leaf.dtype}, which cannot be saved")


def serialize_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Arrays in the safetensors format."""
    return safetensors.numpy.save({name: np.asarray(a, order="C") for name, a in arrays.items()})


def deserialize_arrays(content: bytes) -> dict[str, np.ndarray]:
    """The inverse of `serialize_arrays`. The library's own NumPy reader lacks the small floats."""
    return {
        name: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(content)
    }


def stack_trees(prefix: str, trees: Iterable[tuple[int, int, Any]]) -> dict[str, np.ndarray]:
    """Stack `(member, epoch, tree)` triples, in groups of equal shapes. Trees may be None.

    Group g has `PREFIX/g/index` [tree, (member, epoch)], and `PREFIX/g/leaves/NAME` [tree, ...].
    """
    groups: dict[Any, list[Any]] = defaultdict(list)
    for member, epoch, tree in trees:
        if tree is not None:
            groups[tracing.signature(tree)].append((member, epoch, tree))
    arrays = {}
    for number, group in enumerate(groups.values()):
        arrays[f"{prefix}/{number}/index"] = np.array([row[:2] for row in group], np.int64)
        columns = zip(*(jax.tree.leaves(row[2]) for row in group), strict=True)
        for name, column in zip(get_named_leaves(group[0][2]), columns, strict=True):
            arrays[f"{prefix}/{number}/leaves/{name}"] = np.array(column)
    return arrays


class StackedTrees:
    """Reads what `stack_trees` wrote. The trees' leaves are views of `arrays`."""

    def __init__(self, prefix: str, arrays: Mapping[str, np.ndarray]) -> None:
        self._leaves: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        self._locations: dict[int, dict[int, tuple[str, int]]] = defaultdict(dict)
        self._checked: dict[tuple[str, int], tuple[Any, list[np.ndarray], Any]] = {}
        for name, array in arrays.items():
            own_prefix, group, kind, leaf_name = (*name.split("/", 3), "", "", "")[:4]
            if own_prefix == prefix and kind == "leaves":
                self._leaves[group][leaf_name] = array
            elif own_prefix == prefix:
                for row, (member, epoch) in enumerate(array.tolist()):
                    self._locations[member][epoch] = group, row

    def get_leaves(self, member: int) -> dict[str, np.ndarray] | None:
        """A member's named leaves at epoch 0, if it has any."""
        if member not in self._locations:
            return None
        group, row = self._locations[member][0]
        return {name: stack[row, ...] for name, stack in self._leaves[group].items()}

    def get_trees(self, member: int, template: Any) -> dict[int, Any]:
        """A member's trees by epoch, in the structure of `template`, which they must match."""
        trees = {}
        for epoch, (group, row) in sorted(self._locations.get(member, {}).items()):
            if (key := (group, id(template))) not in self._checked:
                stacks = self._leaves[group]
                first = {name: stack[0, ...] for name, stack in stacks.items()}
                restore_tree(template, first, f"saved member {member}")
                ordered = [stacks[name] for name in get_named_leaves(template)]
                self._checked[key] = template, ordered, jax.tree.structure(template)
            _, ordered, structure = self._checked[key]
            trees[epoch] = structure.unflatten([stack[row, ...] for stack in ordered])
        return trees
