"""The definition of "the same computation": equal jaxprs, with equal bytes in their constants.

The program cache, the grouping of members, `out=` and `load` all compare `hash_jaxpr`.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jreg import checks, hashing, keys

# Parameters that affect placement, memory or names, and not values.
_IGNORED_PARAMS = frozenset(
    (
        *("name", "inline", "keep_unused", "donated_invars", "ctx_mesh", "policy", "prevent_cse"),
        *("sharding", "out_sharding", "in_shardings", "out_shardings", "in_layouts", "out_layouts"),
        *("devices", "srcs", "copy_semantics"),
    )
)
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")

_copies = weakref.WeakValueDictionary[str, np.ndarray]()  # by digest
_digests_of_copies: dict[int, str] = {}  # by id


def hash_jaxpr(jaxpr: core.Jaxpr, *binding: Any) -> hashing.Digest:
    """The digest of a jaxpr's operations and constants, and of how its arguments are bound.

    Custom derivative rules are left out, so differentiate before hashing. A jaxpr that calls
    back into Python has a digest that is not `exact`.
    """
    return _JaxprEncoder().compute_digest((jaxpr, binding))


def copy_constants(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """`jaxpr` with private copies of the arrays that it captured. Equal arrays share one copy."""

    def copy_param(value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            return copy_constants(value)
        if not (isinstance(value, tuple) and any(isinstance(v, core.Jaxpr) for v in value)):
            return value
        copied = list(map(copy_param, value))
        return value if _are_identical(value, copied) else getattr(value, "_make", tuple)(copied)

    def copy_equation(equation: core.JaxprEqn) -> core.JaxprEqn:
        _copy_literals(equation.invars)
        params = {name: copy_param(value) for name, value in equation.params.items()}
        unchanged = _are_identical(equation.params.values(), params.values())
        return equation if unchanged else equation.replace(params=params)

    _copy_literals(jaxpr.outvars)
    equations = list(map(copy_equation, jaxpr.eqns))
    if not jaxpr.consts and _are_identical(jaxpr.eqns, equations):
        return jaxpr  # JAX caches its transformations by identity
    return jaxpr.replace(eqns=equations).with_consts(list(map(_copy_array, jaxpr.consts)))


def find_used_inputs(jaxpr: core.Jaxpr) -> list[bool]:
    """For each input, whether any output depends on it."""
    used = partial_eval.dce_jaxpr(jaxpr.with_consts([]), True)[1]
    return used[len(jaxpr.consts) :]


def iterate_equations(jaxpr: core.Jaxpr, repeats: int = 1) -> Iterator[tuple[core.JaxprEqn, int]]:
    """Every innermost equation, and how many times scans repeat it."""
    for equation in jaxpr.eqns:
        inner = list(core.jaxprs_in_params(equation.params))
        if not inner or equation.primitive.name.startswith("scatter"):
            yield equation, repeats
        for part in inner:
            yield from iterate_equations(part, repeats * equation.params.get("length", 1))


class _JaxprEncoder(hashing.Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._encoded_jaxprs: dict[core.Jaxpr, Any] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            if value not in self._encoded_jaxprs:
                self._encoded_jaxprs[value] = self._encode_jaxpr(value)
            return self._encoded_jaxprs[value]
        if hasattr(value, "key_shape"):  # a random number generator's implementation
            return {"prng": value.name}
        if digest := _digests_of_copies.get(id(value)):
            return {"array": digest}
        return super().encode(value)

    def encode_object(self, value: Any) -> Any:
        match value:
            case jax.core.Tracer() | jax.Ref():
                self.exact = False
                return None
            case jax.Array() if keys.is_key(value):
                with jax.core.eval_context():
                    return self.encode(np.asarray(jax.random.key_data(value)))
            case jax.Array():
                return self.encode(np.asarray(value))
            case jax.core.ShapedArray():
                return _encode_type(value)
            case core.Primitive():
                return value.name
            case jax.tree_util.PyTreeDef():
                node = value.node_data()
                names = node[1] if node and node[0] is dict else node is None
                return self.encode((names, value.children()))
        if hasattr(value, "in_avals_flat"):  # a high-level primitive, such as searchsorted
            return self.encode((type(value), value.params))
        return super().encode_object(value)

    def _encode_jaxpr(self, jaxpr: core.Jaxpr) -> Any:
        numbers: dict[core.Var, int] = {}

        def define(variable: core.Var) -> str:
            numbers[variable] = len(numbers)
            return _encode_type(variable.aval)

        def refer(atom: Any) -> Any:
            if isinstance(atom, core.Literal):
                return _encode_type(atom.aval), np.asarray(atom.val).tobytes().hex()
            return numbers[atom]

        def encode_equation(equation: core.JaxprEqn) -> Any:
            name, params = equation.primitive.name, equation.params
            names = ["call_jaxpr"] if name in _CUSTOM_DERIVATIVES else params.keys()
            encoded = {n: self.encode(params[n]) for n in sorted(names) if n not in _IGNORED_PARAMS}
            self.exact &= "callback" not in name
            inputs = list(map(refer, equation.invars))
            return name, encoded, inputs, list(map(define, equation.outvars))

        inputs = list(map(define, (*jaxpr.constvars, *jaxpr.invars)))
        equations = list(map(encode_equation, jaxpr.eqns))
        return self.encode(jaxpr.consts), inputs, equations, list(map(refer, jaxpr.outvars))


def _encode_type(aval: Any) -> str:
    return _format_type(getattr(aval, "dtype", None), getattr(aval, "shape", ()))


@functools.lru_cache(maxsize=4096)
def _format_type(dtype: Any, shape: tuple[int, ...]) -> str:
    return f"{getattr(dtype, 'name', None)}[{','.join(map(str, shape))}]"


def _copy_array(value: Any) -> Any:
    """On a CPU, even a `jax.Array` may share memory with a NumPy array that the user can change."""
    is_array = isinstance(value, np.ndarray | jax.Array) and not checks.is_traced(value)
    if not is_array or keys.is_key(value) or id(value) in _digests_of_copies:
        return value
    digest = hashing.hash_array(value)
    if (copy := _copies.get(digest)) is None:
        copy = _copies[digest] = np.array(value, subok=True)
        _digests_of_copies[id(copy)] = digest
        weakref.finalize(copy, _digests_of_copies.pop, id(copy))
    return copy


def _copy_literals(atoms: Any) -> None:
    """A literal may be a view of a user's array of shape (). It gets an equal copy, in place."""
    for atom in atoms:
        if isinstance(atom, core.Literal) and getattr(atom.val, "base", None) is not None:
            atom.val = atom.val.copy()


def _are_identical(old: Any, new: Any) -> bool:
    return all(before is after for before, after in zip(old, new, strict=True))
