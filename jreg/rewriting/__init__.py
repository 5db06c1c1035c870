"""Replacing operations that XLA runs slowly on CPU, in a function that has been traced."""

from typing import Any

import jax
from jax import lax
from jax.extend import core

from jreg.rewriting import convolution, pooling

_RULES = {
    lax.conv_general_dilated_p: convolution.replacement,
    lax.select_and_scatter_add_p: pooling.replacement,
}


def for_cpu(closed: Any) -> Any:
    """A closed jaxpr that computes the same, up to rounding. It is itself if no rule applies."""
    old = closed.jaxpr.eqns
    new = list(map(_rewritten, old))
    return closed if _same(old, new) else closed.replace(jaxpr=closed.jaxpr.replace(eqns=new))


def _rewritten(equation: Any) -> Any:
    if equation.primitive in _RULES and all(
        v.aval.size for v in (*equation.invars, *equation.outvars)
    ):
        function = _RULES[equation.primitive](equation.params)
        return _calling(function, equation) if function else equation
    if equation.params.get("name") == "rewritten_for_cpu":
        return equation
    old = {name: v for name, v in equation.params.items() if isinstance(v, core.ClosedJaxpr)}
    new = {name: for_cpu(inner) for name, inner in old.items()}
    unchanged = _same(old.values(), new.values())
    return equation if unchanged else equation.replace(params={**equation.params, **new})


def _calling(function: Any, equation: Any) -> Any:
    (result,) = equation.outvars

    @jax.jit
    def rewritten_for_cpu(*operands: jax.Array) -> jax.Array:
        return function(*operands).astype(result.aval.dtype)

    (call,) = jax.make_jaxpr(rewritten_for_cpu)(*(v.aval for v in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _same(old: Any, new: Any) -> bool:
    return all(before is after for before, after in zip(old, new, strict=True))
