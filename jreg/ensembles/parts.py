"""Trained networks as parts of an ensemble, each with the encoding that it was trained under."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jreg import checks, keys, parallel
from jreg.data.encoding import Encoding
from jreg.training import linen, prediction
from jreg.training.linen import Variables
from jreg.training.network import Network
from jreg.training.prediction import Trained


class Part(NamedTuple):
    trained: Trained
    encoding: Encoding

    def inputs(self, x: Any) -> np.ndarray:
        return self.trained.network.schema.inputs(self.encoding.inputs(x))

    def encode_targets(self, x: Any, y: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
        """The targets and weights of labelled rows, checked."""
        network = self.trained.network
        rows = self.encoding.encode_batch(network.schema, "the labelled", (x, y, weights))
        network.check_targets("y", rows.y)
        return rows.y, rows.weight

    def encode_traceable_inputs(self, x: Any) -> jax.Array:
        """`inputs`, with its checks if `x` is concrete. A traced `x` has only its shape checked."""
        network = self.trained.network
        if not any(map(checks.is_traced, jax.tree.leaves(x))):
            network.check_inputs("x", x := self.inputs(x))
            return jnp.asarray(np.asarray(x))
        x = self.encoding.traced_inputs(jnp.asarray(x))
        if x.shape[1:] != network.schema.x_shape:
            shapes = f"{x.shape[1:]}, but training had {network.schema.x_shape}"
            raise ValueError(f"x has rows of shape {shapes}")
        return x


def check(parts: Sequence[Part], voting: bool) -> None:
    """Refuse parts whose predictions cannot be combined."""
    networks = dict.fromkeys(part.trained.network for part in parts)
    if len(shapes := {network.predictions.shape[1:] for network in networks}) > 1:
        raise ValueError(f"these members' predictions differ in shape: {sorted(shapes)}")
    encodings = {id(part.encoding): part.encoding for part in parts}.values()
    if len({repr((encoding.classes, encoding.y_columns)) for encoding in encodings}) > 1:
        raise ValueError("these members were trained on different classes or target columns")
    kinds = {network.kind for network in networks} if voting or len(networks) > 1 else set()
    if voting and "amounts" in kinds:
        raise ValueError("only classifiers can vote, but these members predict amounts")
    if len(kinds) > 1 and not (voting and kinds == {"classes", "scores"}):
        raise ValueError(
            "some of these members give probabilities and some don't, so their mean has no "
            'meaning: choose members of one kind, or use combine="vote"'
        )


def predictions(parts: Sequence[Part], x: Any) -> Iterator[np.ndarray]:
    """Each part's linked outputs, in turn, on the first one's scale of targets."""
    for _, group in itertools.groupby(parts, lambda p: (id(p.encoding), p.trained.network.schema)):
        first, *_ = alike = list(group)
        outputs = prediction.outputs([part.trained for part in alike], first.inputs(x), linked=True)
        yield from (_rescaled(output, first, parts[0]) for output in outputs)


def traced(
    parts: Sequence[Part],
    variables: Sequence[Variables],
    x: Any,
    finish: Callable[[Network, jax.Array, jax.Array], jax.Array] = lambda *given: given[2],
    key: Any = None,
) -> jax.Array:
    """`predictions` in pure JAX: [member, row, ...]. A structure's members are computed together.

    Each gives `finish(network, outputs, predictions)`. The `key` is for models that are random in
    evaluation.
    """
    words = np.zeros(2, np.uint32) if key is None else jax.random.key_data(keys.fast(key))
    if len(variables) != len(parts):
        raise ValueError(f"there are variables for {len(variables)} members, not {len(parts)}")
    pairs, groups = zip(parts, variables, strict=True), []
    for _, group in itertools.groupby(pairs, lambda p: (p[0].trained.network, id(p[0].encoding))):
        alike = list(group)
        first, own = alike[0][0], [(part.trained.floats, tree) for part, tree in alike]
        network, inputs = first.trained.network, first.encode_traceable_inputs(x)
        predict = functools.partial(_predict, network, finish, words, inputs)
        if len(own) == 1 or (
            parallel.use_cpu_kernels() and network.forward(network.schema.x_dtype).convolves
        ):
            outputs = jnp.stack(list(map(predict, own)))  # gradients are slow under vmap
        else:
            outputs = jax.vmap(predict)(jax.tree.map(_stack, *own))
        groups.append(_rescaled(outputs, first, parts[0]))
    return jnp.concatenate(groups)


def _predict(network: Network, finish: Any, words: Any, x: jax.Array, member: Any) -> jax.Array:
    floats, variables = member
    return finish(network, *network.apply(floats, linen.without_sown(variables), words, x))


def _stack(*leaves: Any) -> Any:
    return (np if all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves) else jnp).stack(
        leaves
    )


def _rescaled(output: Any, own: Part, wanted: Part) -> Any:
    if own.encoding.y_scale == wanted.encoding.y_scale:
        return output
    return wanted.encoding.undecode(own.encoding.decode(output))
