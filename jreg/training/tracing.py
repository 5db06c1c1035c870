"""Traced functions, and a cache that compiles each distinct computation once.

Functions are kept as jaxprs, so a run goes on predicting with the model that it trained.
"""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.extend import core

from jreg import jaxprs, parallel, rewriting

_CACHE_SIZE = 1024
_cache: OrderedDict[Hashable, Any] = OrderedDict()


def remember[Value](key: Hashable, make: Callable[[], Value]) -> Value:
    """`make()`, or what it gave for this key before, if that was recent."""
    key = key, parallel.on_cpu(), *get_numeric_settings().values()
    value = _cache.pop(key) if key in _cache else make()
    _cache[key] = value
    if len(_cache) > _CACHE_SIZE:
        _cache.popitem(last=False)
    return value


def get_numeric_settings() -> dict[str, Any]:
    """The JAX settings that change results, by their names in `jax.config`."""
    names = "jax_enable_x64", "jax_default_matmul_precision", "jax_threefry_partitionable"
    return {name: getattr(jax.config, name) for name in names}


def clear_cache() -> None:
    """Drop the compiled programs that later fits would reuse, to free their memory."""
    _cache.clear()


def signature(tree: Any) -> Hashable:
    """The structure, shapes and types of a tree of arrays."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def shapes(tree: Any, rows: int | None = None) -> Any:
    """Stand-ins for the arrays of `tree`, with another length if `rows` is given."""

    def stand_in(leaf: Any) -> jax.ShapeDtypeStruct:
        shape = leaf.shape if rows is None else (rows, *leaf.shape[1:])
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    return jax.tree.map(stand_in, tree)


def stacked(tree: Any, width: int) -> Any:
    """Stand-ins for so many of `tree`, on a new first axis."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((width, *leaf.shape), leaf.dtype), tree)


class Frozen:
    """A function as it traced for arguments of one shape, with copies of its constants.

    Two are equal if they are the same computation, as `jaxprs.hash_jaxpr` defines it.

    Attributes:
        arguments, results: their shapes.
        digest: of the jaxpr as it traced for this process's devices.
        portable_digest: of the jaxpr as it traces for a CPU. `Structure.freeze` sets it.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self.jaxpr = jaxprs.copy_constants(jaxpr)
        self.arguments, self.results = shapes(arguments), shapes(results)
        self._trees = jax.tree.structure(self.arguments), jax.tree.structure(self.results)
        self.digest = self.portable_digest = jaxprs.hash_jaxpr(self.jaxpr, *self._trees)

    def __hash__(self) -> int:
        return hash(self.digest) if self.digest.exact else id(self)

    def __eq__(self, other: object) -> bool:
        comparable = isinstance(other, Frozen) and self.digest.exact
        return self is other or (comparable and self._key == other._key)  # type: ignore[attr-defined]

    def __call__(self, *arguments: Any) -> Any:
        """Evaluate it in its fastest form, which is not to be differentiated."""
        return self._evaluate(self._optimized_jaxpr, arguments)

    def call_differentiably(self, *arguments: Any) -> Any:
        """Evaluate it as it was traced, with its own custom derivative rules."""
        return self._evaluate(self.jaxpr, arguments)

    def equations(self) -> Iterator[tuple[core.JaxprEqn, int]]:
        """Every innermost operation, and how many times scans repeat it."""
        return jaxprs.iterate_equations(self._optimized_jaxpr)

    @property
    def used_arguments(self) -> tuple[Any, ...]:
        """For each leaf of `arguments`, whether any result depends on it."""
        used = remember((self, "used"), lambda: jaxprs.find_used_inputs(self.jaxpr))
        return jax.tree.unflatten(self._trees[0], used)

    @functools.cached_property
    def convolves(self) -> bool:
        return any(eqn.primitive.name == "conv_general_dilated" for eqn, _ in self.equations())

    @functools.cached_property
    def convolves_slowly(self) -> bool:
        """Whether it has a convolution that `rewriting` leaves as it is."""
        return any(
            equation.primitive.name == "conv_general_dilated"
            and not rewriting.convolution.replacement(equation.params)
            for equation, _ in self.equations()
        )

    @functools.cached_property
    def factorizes(self) -> bool:
        """Whether it calls LAPACK on a CPU."""
        names = ("cholesky", "triangular_solve", "lu", "qr", "geqrf", "eig", "eigh", "svd")
        return any(equation.primitive.name in names for equation, _ in self.equations())

    @property
    def _key(self) -> Hashable:
        return self.digest, self._trees

    @functools.cached_property
    def _optimized_jaxpr(self) -> core.Jaxpr:
        if not parallel.on_cpu():
            return self.jaxpr
        return remember((self, "optimized"), lambda: rewriting.for_cpu(self.jaxpr))

    def _evaluate(self, jaxpr: core.Jaxpr, arguments: Any) -> Any:
        leaves = core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(self._trees[1], leaves)


class Program:
    """A function that has been traced. It compiles when first needed, in any thread."""

    def __init__(self, lowered: jax.stages.Lowered) -> None:
        self._lowered: Any = lowered
        self._lock = threading.Lock()
        self.compiled: Any = None

    def compile(self) -> Program:
        with self._lock:
            if self._lowered:
                self.compiled, self._lowered = self._lowered.compile(), None
        return self

    def __call__(self, *arguments: Any) -> Any:
        return self.compile().compiled(*arguments)


def lower(
    function: Callable[..., Any],
    *arguments: Any,
    donate: tuple[int, ...] = (),
    crowded: bool = False,
    device: Any = None,
) -> Program:
    """Trace `function` now, for arguments of these shapes. Equal computations share a program."""
    options = parallel.compiler_options(crowded) | parallel.same_sums()
    sharding = device and jax.sharding.make_single_device_sharding(device)
    placed = {"in_shardings": sharding} if device else {}
    jitted = jax.jit(function, donate_argnums=donate, compiler_options=options, **placed)
    traced = jitted.trace(*shapes(arguments))
    digest = jaxprs.hash_jaxpr(traced.jaxpr)
    if not digest.exact:
        return Program(traced.lower())
    binding = signature(arguments), jax.tree.structure(traced.out_info)
    key = digest, binding, donate, tuple(options.items()), device
    return remember(key, lambda: Program(traced.lower()))
