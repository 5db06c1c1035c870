"""A function as an argument of `jit`, which compiles again only if its code changes."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend import core

from jreg import jaxprs, parallel, rewriting


class _Code:
    """A jaxpr that takes its constants as arguments. Equality is by `jaxprs.hash_jaxpr`."""

    def __init__(self, jaxpr: Any, results: Any) -> None:
        self.jaxpr, self.results = jaxpr, results

    def run(self, constants: list[Any], leaves: list[Any]) -> Any:
        closed = self.jaxpr.with_consts(constants)
        closed = rewriting.for_cpu(closed) if parallel.use_cpu_kernels() else closed
        found = core.jaxpr_as_fun(closed)(*leaves)
        return jax.tree.unflatten(jax.tree.structure(self.results), found)

    @functools.cached_property
    def _key(self) -> Hashable:
        digest = jaxprs.hash_jaxpr(self.jaxpr)
        return (digest if digest.exact else id(self)), jax.tree.structure(self.results)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and self._key == other._key


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Closure:
    """A traced function. The arrays that it closed over, such as weights, are its leaves.

    It is not to be differentiated: custom rules for that play no part in its equality.
    """

    code: _Code
    constants: list[Any]

    @classmethod
    def trace(cls, function: Callable[..., Any], *arguments: Any) -> Closure:
        closed, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        code = _Code(jaxprs.copy_constants(closed.with_consts([])), results)
        return cls(code, list(closed.consts))

    def __call__(self, *arguments: Any) -> Any:
        return self.code.run(self.constants, jax.tree.leaves(arguments))

    def tree_flatten(self) -> tuple[list[Any], _Code]:
        return self.constants, self.code

    @classmethod
    def tree_unflatten(cls, code: _Code, constants: Any) -> Closure:
        return cls(code, list(constants))
