"""Refusing data that a traced function would narrow in a cast, or use as an index out of range.

JAX does both silently. The jaxpr is evaluated as far as it depends on the data alone, so the model
itself never runs unless an index is out of range.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jreg import narrowing
from jreg.training import tracing

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")
_COPIES = (  # primitives whose outputs hold only values of their first input
    *("reshape", "squeeze", "slice", "split", "unstack", "transpose", "broadcast_in_dim", "rev"),
    *("convert_element_type", "stop_gradient", "copy", "gather"),
)
_BLOCK_ELEMENTS = 1 << 24  # of a cast's inputs that are compared with each other


class _Value(NamedTuple):
    """A variable that can be computed without the parameters. Any other is None."""

    array: Any
    sources: frozenset[str] = frozenset()  # the names of the data that it depends on
    is_copy: bool = False  # whether it holds only values of its one source
    is_index: bool = False  # whether NumPy-style indexing would wrap it if it is negative


class _Site(NamedTuple):
    """A cast to `dtype`, or else a lookup whose indices must be from 0 to `limits`."""

    source: str
    is_copy: bool
    dtype: Any = None
    limits: tuple[int, ...] = ()
    in_loop: bool = False


def check_values(function: tracing.Frozen, data: Mapping[str, Any], arguments: Any) -> None:
    """Refuse `data`, arrays [row, ...] by name, if `function` would narrow or clamp a value.

    `arguments` is a tree prefix of the function's, with the name of each leaf that is data, and ""
    for the rest. An index may be out of range if no result depends on what it selects.
    """
    names = tuple(jax.tree.leaves(jax.tree.broadcast(arguments, function.arguments)))
    with jax.core.eval_context():  # `ensemble(x)` may be called under `jit`
        analysis = tracing.remember((function, names), lambda: _Analysis(function, names))
        analysis.check(data)


class _Analysis:
    def __init__(self, function: tracing.Frozen, names: Sequence[str]) -> None:
        self._jaxpr, self._names = function.jaxpr, names
        self._shapes = jax.tree.leaves(function.arguments)
        self._data_shapes = {n: s for n, s in zip(names, self._shapes, strict=True) if n}
        self._sites: list[_Site] = []
        self._operand_shapes = jax.eval_shape(self._compute_operands, self._data_shapes)
        self._compiled_operands = jax.jit(self._compute_operands)
        self._compiled_results = jax.jit(self._compute_results)

    def check(self, data: Mapping[str, Any]) -> None:
        get_range = functools.cache(lambda name: (float(data[name].min()), float(data[name].max())))

        def is_safe(index: int) -> bool:
            if not (site := self._sites[index]).is_copy:
                return False
            low, high = get_range(site.source)
            if site.dtype is None:
                return low >= 0 and high <= min(site.limits)
            safe = narrowing.get_safe_magnitude(self._operand_shapes[index].dtype, site.dtype)
            return max(-low, high) <= safe and (low >= 0 or site.dtype.kind != "u")

        if not (suspects := [index for index in range(len(self._sites)) if not is_safe(index)]):
            return
        casts: dict[int, list[np.ndarray]] = {index: [] for index in suspects}
        for chunk, is_last in self._iterate_chunks(data):
            operands = self._compiled_operands(chunk)
            is_masked = functools.cache(functools.partial(self._is_masked, chunk))
            for index in suspects:
                site, operand = self._sites[index], np.asarray(operands[index])
                if site.dtype is None:
                    self._check_indices(site, operand, is_masked)
                    continue
                casts[index].append(np.atleast_1d(operand))
                if is_last or len(casts[index]) * operand.size > _BLOCK_ELEMENTS:
                    block, casts[index] = np.concatenate(casts[index]), []
                    narrowing.check_cast(site.source, block, site.dtype, ", as the recipe casts it")

    def _check_indices(
        self, site: _Site, indices: np.ndarray, is_masked: Callable[[], bool]
    ) -> None:
        invalid = (indices < 0) | (indices > np.array(site.limits))
        if invalid.any() and (site.in_loop or not is_masked()):
            position = np.argwhere(invalid)[0]
            raise ValueError(
                f"{site.source} gives the index {indices[*position]} to a table or an embedding "
                f"whose indices are from 0 to {site.limits[position[-1]]}: enlarge the table, or "
                "map such values to a valid index"
            )

    def _is_masked(self, chunk: Mapping[str, Any]) -> bool:
        """Whether the results, at random parameters, ignore what invalid indices select."""
        arguments = [chunk.get(n, v) for n, v in zip(self._names, self._random, strict=True)]
        first, last = (self._compiled_results(arguments, use_last) for use_last in (False, True))
        return all(map(functools.partial(np.array_equal, equal_nan=True), first, last, strict=True))

    @functools.cached_property
    def _random(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)

        def draw(like: jax.ShapeDtypeStruct) -> np.ndarray:
            if like.ndim < 2:  # such as a variance or a rate. Integers become 0
                return rng.uniform(0.1, 0.5, like.shape).astype(like.dtype)
            scale = jnp.issubdtype(like.dtype, jnp.floating) / math.sqrt(like.shape[-2] or 1)
            return rng.normal(0, scale, like.shape).astype(like.dtype)

        return list(map(draw, self._shapes))

    def _iterate_chunks(self, data: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], bool]]:
        name, like = next(iter(self._data_shapes.items()))
        row_count, size = len(data[name]), like.shape[0]
        for start in range(0, row_count, size):
            rows = np.minimum(np.arange(size), row_count - start - 1)
            parts = {n: np.asarray(data[n][start : start + size])[rows] for n in self._data_shapes}
            yield parts, start + size >= row_count

    def _compute_operands(self, data: Mapping[str, Any]) -> list[Any]:
        """The input of each site. This also lists the sites."""
        interpreter = _Interpreter()
        inputs = [_Value(data[n], frozenset([n]), True) if n else None for n in self._names]
        interpreter.evaluate(self._jaxpr, inputs)
        self._sites = interpreter.sites
        return interpreter.operands

    def _compute_results(self, arguments: Sequence[Any], use_last: jax.Array) -> list[Any]:
        pairs = zip(arguments, self._names, strict=True)
        inputs = [_Value(array, frozenset([name] if name else [])) for array, name in pairs]
        results = _Interpreter(use_last).evaluate(self._jaxpr, inputs)
        return [jnp.asarray(result.array, jnp.float32) for result in results if result]


class _Interpreter:
    """Evaluates the equations whose inputs are known, and collects the sites that data reaches.

    Invalid indices are replaced by the first valid one, or by the last if `use_last`.
    """

    def __init__(self, use_last: Any = False) -> None:
        self._use_last = use_last
        self.sites: list[_Site] = []
        self.operands: list[Any] = []

    def evaluate(self, jaxpr: core.Jaxpr, inputs: Sequence[_Value | None]) -> list[_Value | None]:
        values: dict[Any, Any] = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= zip(jaxpr.constvars, map(_Value, jaxpr.consts), strict=True)
        producers = {variable: eqn for eqn in jaxpr.eqns for variable in eqn.outvars}

        def read(atom: Any) -> Any:
            return _Value(atom.val) if isinstance(atom, core.Literal) else values.get(atom)

        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            if _wraps_index(equation, producers) and operands[1] and operands[1].sources:
                outputs = [operands[1]._replace(is_index=True)]
            else:
                outputs = self._evaluate_equation(equation, operands)
            values |= zip(equation.outvars, outputs, strict=bool(outputs))
        return list(map(read, jaxpr.outvars))

    def _evaluate_equation(self, equation: Any, operands: list[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        sources = frozenset().union(*(operand.sources for operand in operands if operand))
        if sources and name in _CALLS:
            return self.evaluate(params.get("jaxpr") or params["call_jaxpr"], operands)
        if sources and name == "scan":
            self._visit_scan(equation, operands)
        elif name in ("gather", "dynamic_slice"):
            operands = [operands[0], *self._visit_lookup(equation, operands[1:])]
        elif name == "convert_element_type" and sources and operands[0].is_copy:
            self._visit_cast(operands[0], equation.invars[0].aval.dtype, params["new_dtype"])
        if equation.effects or not all(operands):
            return []
        arrays = [operand.array for operand in operands]
        outputs = equation.primitive.bind(*arrays, **equation.primitive.get_bind_params(params))
        is_copy = name in _COPIES and operands[0].is_copy and sources == operands[0].sources
        is_index = any(operand.is_index for operand in operands)
        outputs = outputs if equation.primitive.multiple_results else [outputs]
        return [_Value(output, sources, is_copy, is_index) for output in outputs]

    def _visit_cast(self, value: _Value, old: Any, new: Any) -> None:
        if narrowing.get_safe_magnitude(old, new) < np.inf:
            self._add_site(_Site(min(value.sources), True, dtype=new), value.array)

    def _visit_lookup(self, equation: Any, indices: list[Any]) -> list[Any]:
        params, shape = equation.params, equation.invars[0].aval.shape
        is_gather = equation.primitive.name == "gather"
        axes = (
            [params["dimension_numbers"].start_index_map] if is_gather else np.ndindex(len(shape))
        )

        def visit(value: Any, own_axes: Sequence[int]) -> Any:
            if not (value and value.sources) or params.get("fill_value") == 0:
                return value
            if params.get("mode") == jax.lax.GatherScatterMode.CLIP and not value.is_index:
                return value  # the caller asked for clipping
            limits = tuple(shape[axis] - params["slice_sizes"][axis] for axis in own_axes)
            array = jnp.asarray(value.array)
            site = _Site(min(value.sources), value.is_copy, limits=limits)
            self._add_site(site, jnp.atleast_1d(array))
            last = jnp.broadcast_to(np.array(limits if is_gather else limits[0]), array.shape)
            wide = array.astype(last.dtype)
            valid = jnp.where((wide >= 0) & (wide <= last), wide, last * self._use_last)
            return value._replace(array=valid.astype(array.dtype))

        return list(map(visit, indices, axes, strict=True))

    def _visit_scan(self, equation: Any, operands: list[Any]) -> None:
        """Visit the body once for each element of the scanned inputs, with an unknown carry."""
        body, inner = equation.params["jaxpr"], _Interpreter()
        pairs = zip(equation.invars, body.invars, strict=True)
        scanned = [outer.aval.ndim > own.aval.ndim for outer, own in pairs]
        pairs = zip(equation.outvars, body.outvars, strict=True)
        carry_count = sum(outer.aval.ndim == own.aval.ndim for outer, own in pairs)
        carry = range(scanned.count(False) - carry_count, scanned.count(False))

        def visit(step: jax.Array) -> list[Any]:
            def get_input(index: int, value: Any) -> Any:
                if value is None or index in carry:
                    return None
                is_scanned = scanned[index]
                return value._replace(array=jnp.asarray(value.array)[step]) if is_scanned else value

            inner.evaluate(body, [get_input(*pair) for pair in enumerate(operands)])
            return inner.operands

        arrays = jax.vmap(visit)(jnp.arange(equation.params["length"]))
        for site, array in zip(inner.sites, arrays, strict=True):
            self._add_site(site._replace(in_loop=True), array.reshape(-1, *array.shape[2:]))

    def _add_site(self, site: _Site, operand: Any) -> None:
        self.sites.append(site)
        self.operands.append(operand)


def _wraps_index(equation: Any, producers: Mapping[Any, core.JaxprEqn]) -> bool:
    """Whether it is `select(i < 0, i, i + n)`, which NumPy-style indexing applies to an index i."""
    if equation.primitive.name != "select_n" or len(equation.invars) != 3:
        return False
    condition, index, wrapped = equation.invars
    parts = [
        None if isinstance(v, core.Literal) else producers.get(v) for v in (condition, wrapped)
    ]
    found = [(part.primitive.name, part.invars[0] is index) for part in parts if part]
    return found == [("lt", True), ("add", True)] and index.aval.dtype.kind == "i"
