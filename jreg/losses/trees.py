"""Binary trees over classes, for the hierarchical softmax."""

import dataclasses
import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jreg import checks

MAX_DEPTH = 128
_GROUP = (list, tuple, range)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tree:
    """A leaf per class, and one node fewer. Make one with `balanced`, `huffman` or `nested`.

    Nodes are numbered level by level from the root. Node v has the branches 2v and 2v + 1.

    Attributes:
        class_branch, node_branch: the branch that leads to each; -1 for the root.
        levels: the first node of each level, then the number of nodes.
    """

    class_branch: np.ndarray
    node_branch: np.ndarray
    levels: tuple[int, ...]

    def __repr__(self) -> str:
        return f"<Tree of {self.classes} classes and depth {self.depth}>"

    @property
    def classes(self) -> int:
        return len(self.class_branch)

    @property
    def nodes(self) -> int:
        """The number of outputs that a model needs."""
        return len(self.node_branch)

    @property
    def depth(self) -> int:
        """The most nodes on the way to a class."""
        return len(self.levels) - 1

    @classmethod
    def balanced(cls, classes: int) -> Tree:
        """Halves, and halves of those, so that the depth is ⌈log₂ classes⌉."""
        checks.count("classes", classes, least=2)
        return cls.nested(range(classes))

    @classmethod
    def huffman(cls, counts: Any) -> Tree:
        """The tree with the least Σ count · depth, for counts [class]. Source: Huffman 1952."""
        counts = np.asarray(counts, float)
        if counts.ndim != 1 or not (np.isfinite(counts) & (counts >= 0)).all():
            raise ValueError("counts must be a finite number for each class, none negative")
        # Among equal counts the oldest are joined first, which keeps the tree shallow.
        heap: list[Any] = [(count, label, label) for label, count in enumerate(counts.tolist())]
        heapq.heapify(heap)
        for age in range(len(counts), 2 * len(counts) - 2):
            first, second = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (first[0] + second[0], age, (first[2], second[2])))
        return cls.nested([group for *_, group in heap])

    @classmethod
    def nested(cls, groups: Sequence[Any]) -> Tree:
        """Your own tree, as lists within lists that hold each label once: `[[0, 1], [2, 3, 4]]`.

        A group of more than two is split in halves, which loses nothing.
        """
        leaves: list[tuple[int, int]] = []  # (label, branch)
        node_branch: list[int] = []
        reached: list[tuple[Any, int]] = [(groups, -1)]
        levels = [0]
        while reached:
            if len(levels) > MAX_DEPTH + 1:
                raise ValueError(f"the tree is deeper than the limit of {MAX_DEPTH}")
            below = []
            for group, branch in reached:
                while isinstance(group, _GROUP) and len(group) == 1:
                    group = group[0]
                if isinstance(group, _GROUP) and group:
                    half, left = len(group) // 2, 2 * len(node_branch)
                    below += [(group[:half], left), (group[half:], left + 1)]
                    node_branch.append(branch)
                else:
                    checks.count("each leaf of a tree", group, least=0)
                    leaves.append((group, branch))
            levels += [len(node_branch)] if below else []
            reached = below
        counts = Counter(label for label, _ in leaves)
        for label in range(max(len(leaves), 2)):
            if counts[label] != 1:
                raise ValueError(
                    f"a tree must hold each of at least 2 labels once, counting from 0, but has "
                    f"{label} {counts[label]} times"
                )
        class_branch = np.array([branch for _, branch in sorted(leaves)], np.int32)
        return cls(class_branch, np.array(node_branch, np.int32), tuple(levels))
