"""Trained members' outputs and scores, on rows that have been checked."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jreg import keys, parallel
from jreg.training import tracing
from jreg.training.casting import Cast
from jreg.training.chunking import on_any_members
from jreg.training.linen import Variables
from jreg.training.network import Network

_SMALL = 50_000  # elements: such members are quicker stacked than called one by one


class Trained(NamedTuple):
    """One member, ready to predict."""

    network: Network
    floats: Mapping[str, np.float32]
    variables: Variables

    @classmethod
    def of(cls, cast: Cast, variables: Variables) -> Trained:
        return cls(cast.network, cast.floats, variables)

    def score(
        self,
        outputs: np.ndarray,
        y: np.ndarray,
        linked: bool = False,
        weight: Any = None,
        x: np.ndarray | None = None,
    ) -> dict[str, float]:
        """The mean loss and metrics of raw outputs, or those that `linked` outputs have.

        A metric that needs the model needs the inputs `x`.
        """
        names = self.network.linked_scores if linked else self.network.scores
        if not names:
            return {}
        outputs = outputs.astype(
            (self.network.predictions if linked else self.network.outputs).dtype
        )
        if x is not None and (examiner := self.network.examiner(x.dtype, y.dtype)):
            rows = examiner(self.floats, self.variables, x, y)
        else:
            rows = self.network.scorer(y.dtype, linked)(self.floats, outputs, y)
        weight = np.ones(len(y), np.float32) if weight is None else np.asarray(weight)
        counted = slice(None) if weight.all() else weight > 0
        means = np.average(rows[counted].astype(np.float64), axis=0, weights=weight[counted])
        scores = dict(zip(names, means.tolist(), strict=True))
        for name, frozen in self.network.trace_dataset_scores(len(y), y.dtype, linked).items():
            arguments = dict(self.floats), outputs, y, weight.astype(np.float32)
            lower = functools.partial(tracing.lower, frozen.__call__, *arguments)
            scores[name] = float(tracing.remember((frozen, tracing.lower), lower)(*arguments))
        return scores

    def link(self, outputs: np.ndarray) -> np.ndarray:
        return self.network.linker()(self.floats, outputs)


def check_kept(members: Sequence[Trained]) -> None:
    if any(member.variables is None for member in members):
        raise ValueError(
            "this needs weights that the run did not keep: its ensemble has those that it did, "
            'and the column "kept" of its members says which'
        )


def outputs(
    members: Sequence[Trained],
    x: np.ndarray,
    *,
    linked: bool,
    key: jax.Array | None = None,
    rows: Callable[[int], Any] | None = None,
) -> Iterator[np.ndarray]:
    """Each member's outputs in turn, for `x` or its `rows(place)`. A key turns dropout on."""
    check_kept(members)
    networks = dict.fromkeys(member.network for member in members)
    shapes = {(n.predictions if linked else n.outputs).shape[1:] for n in networks}
    if len(shapes) > 1:
        raise ValueError(f"these members' outputs differ in shape: {sorted(shapes)}")
    for network in networks:
        network.check_inputs("x", x)
    words = np.zeros((len(members), 2), np.uint32)
    if key is not None:
        words = np.asarray(jax.random.key_data(jax.random.split(keys.fast(key), len(members))))
    network, *others = networks
    small = (
        len(x) <= network.chunk and network.size < _SMALL and not network.forward(x.dtype).convolves
    )
    if small and len(members) > 1 and not others and rows is None:
        each = [(m.floats, m.variables, own) for m, own in zip(members, words, strict=True)]
        return network.predictor(x.dtype, key is not None, linked, on_any_members)(each, x)
    predictors = {
        network: network.predictor(x.dtype, key is not None, linked) for network in networks
    }

    def predict(place: int) -> np.ndarray:
        network, floats, variables = members[place]
        return predictors[network](floats, variables, words[place], x[rows(place)] if rows else x)

    return parallel.spread(predict, range(len(members)))
