"""Comparing the gradient of a function of pytrees with its differences."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jreg import checks, weights
from jreg.gradcheck import differences
from jreg.gradcheck.report import GOOD, Comparison, Report


class PrecisionError(ValueError):
    """The function insists on floats that are too coarse for differences."""


def check(
    function: Callable[..., Any],
    *arguments: Any,
    samples: int = 8,
    kinks: bool = False,
    seed: int = 0,
) -> Report:
    """Compare a = ∇f with n = (f(θ + h) - f(θ - h)) / 2h, by |a - n| / max(|a|, |n|).

    It runs in float64, and leaves JAX's settings as they were. A step that crosses a kink is tried
    again shorter. Source: Stanford's CS231n notes, "Gradient checks".

    Args:
        function: anything that `jax.vjp` takes, such as a `custom_vjp`. Outputs other than one
            scalar are summed with fixed random weights. Give it a fixed key if it is random.
        arguments: pytrees. Their floats are checked, and their other leaves are passed on.
        samples: coordinates per leaf. A random direction through the whole leaf is tried too.
        kinks: say that the function has kinks, even if no step crosses one.
        seed: picks the coordinates and directions.
    """
    checks.count("samples", samples)
    rng = np.random.default_rng(seed)
    tree = arguments[0] if len(arguments) == 1 else arguments
    named, structure = jax.tree.flatten_with_path(tree)
    given = [leaf for _, leaf in named]
    places = [place for place, leaf in enumerate(given) if _is_float(leaf) and np.size(leaf)]
    if not places:
        raise ValueError("there is nothing to check: the arguments hold no real floats")

    def outputs(floats: list[jax.Array]) -> list[jax.Array]:
        changed = dict(zip(places, floats, strict=True))
        leaves = [changed.get(place, leaf) for place, leaf in enumerate(given)]
        filled = jax.tree.unflatten(structure, leaves)
        results = function(filled) if len(arguments) == 1 else function(*filled)
        return list(filter(_is_float, jax.tree.leaves(results)))

    with jax.enable_x64(True):
        point = [jnp.asarray(np.asarray(given[place], np.float64)) for place in places]
        values, pull_back = jax.vjp(outputs, point)
        mix = _mixture(rng, values)
        _check_precision(jax.make_jaxpr(pull_back)(mix).jaxpr, [True] * len(mix))
        size = sum(np.abs(np.multiply(m, v)).sum() for m, v in zip(mix, values, strict=True))

        def value_with(position: int, leaf: np.ndarray) -> float:
            moved = outputs([*point[:position], jax.device_put(leaf), *point[position + 1 :]])
            return sum(float(np.vdot(m, v)) for m, v in zip(mix, moved, strict=True))

        found = [
            comparison
            for position, (place, grad) in enumerate(zip(places, pull_back(mix)[0], strict=True))
            for comparison in _compare(
                weights.path_name(named[place][0]) or "argument",
                functools.partial(value_with, position),
                np.asarray(point[position]),
                np.asarray(grad),
                _directions(rng, np.asarray(grad), samples),
                size,
            )
        ]
    return Report(tuple(found), kinks or any(each.kink for each in found))


def _compare(
    name: str,
    value_at: Callable[[np.ndarray], float],
    leaf: np.ndarray,
    grad: np.ndarray,
    directions: Iterator[tuple[tuple[int, ...] | None, np.ndarray]],
    size: float,
) -> Iterator[Comparison]:
    def along(index: tuple[int, ...] | None, direction: np.ndarray) -> Comparison:
        moved = direction != 0
        analytic = float(np.vdot(grad[moved], direction[moved]))
        slope = differences.slope(
            lambda step: value_at(leaf + step * direction),
            scale=max(1.0, abs(leaf * direction).max()),
            size=size + np.nan_to_num(abs(leaf[moved] * grad[moved]), posinf=0).sum(),
            enough=lambda numeric: abs(numeric - analytic) <= GOOD * abs(analytic),
        )
        return Comparison(
            name, index, analytic, float(slope.value), float(slope.uncertainty), slope.kink
        )

    return (along(*pair) for pair in directions)


def _directions(
    rng: np.random.Generator, grad: np.ndarray, samples: int
) -> Iterator[tuple[tuple[int, ...] | None, np.ndarray]]:
    """Some coordinates, half of them where the gradient isn't 0, then one through all of them."""
    order = rng.permutation(grad.size)
    lively = order[grad.ravel()[order] != 0][: (samples + 1) // 2]
    for flat in list(dict.fromkeys([*lively, *order[:samples]]))[:samples]:
        direction = np.zeros(grad.shape)
        direction.flat[flat] = 1
        yield tuple(map(int, np.unravel_index(flat, grad.shape))), direction
    if grad.size > samples:
        yield None, rng.choice([-1, 1], grad.shape) / np.sqrt(grad.size)


def _mixture(rng: np.random.Generator, values: list[jax.Array]) -> list[np.ndarray]:
    """The weights that sum the outputs to one number."""
    if not values or not all(jnp.isfinite(value).all() for value in values):
        raise ValueError("the function must give finite floats at the point that is checked")
    if sum(value.size for value in values) == 1:
        return [np.ones(value.shape, value.dtype) for value in values]
    return [np.asarray(rng.standard_normal(value.shape), value.dtype) for value in values]


def _check_precision(backward: Any, reached: list[bool]) -> None:
    """Refuse a backward pass in which what the `reached` inputs carry is rounded below float64."""
    carried = {v for v, mark in zip(backward.invars, reached, strict=True) if mark}
    for equation in backward.eqns:
        marks = [not isinstance(v, core.Literal) and v in carried for v in equation.invars]
        if not any(marks):
            continue
        carried.update(equation.outvars)
        for variable in itertools.compress(equation.invars, marks):
            if _is_float(variable.aval) and variable.aval.dtype != np.float64:
                raise PrecisionError(
                    f"the function computes in {variable.aval.dtype} inside, where differences are "
                    "mostly rounding: take out the cast or the dtype= for the check"
                )
        for inner in core.jaxprs_in_params(equation.params):
            # A call's operands end with those of its body.
            _check_precision(inner, [*[False] * len(inner.invars), *marks][len(marks) :])


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or jnp.issubdtype(getattr(leaf, "dtype", int), jnp.floating)
