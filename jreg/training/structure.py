"""A recipe as a function of its floats alone, which is traced once for all their values.

A recipe may read globals that change between calls, so every call traces it again. Only what is
compiled from a trace is cached.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jreg import parallel
from jreg.training.recipe import Recipe, RecipeFunction
from jreg.training.tracing import Frozen, remember, shapes


class Hyperparameters(dict[str, Any]):
    """A recipe's `h`."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"the recipe reads h[{name!r}], but the setting has only {', '.join(self)}")


def build(recipe: RecipeFunction, h: Mapping[str, Any]) -> Recipe:
    built = recipe(Hyperparameters(h))
    if not isinstance(built, Recipe):
        raise ValueError(f"a recipe must return a jreg.Recipe, not {type(built).__name__}")
    return built


class Structure:
    """A recipe with all fixed but the floats, so that one program serves every value of them.

    Attributes:
        example: the recipe of one of its settings, with plain numbers.
        values, floats: that setting's traced hyperparameters, and stand-ins for them.
    """

    def __init__(
        self, recipe: RecipeFunction, fixed: Mapping[str, Any], floats: Mapping[str, float]
    ) -> None:
        self.recipe, self.fixed, self.values = recipe, fixed, floats
        self.example = self.build(floats)
        self.floats = {name: jax.ShapeDtypeStruct((), np.float32) for name in floats}

    def build(self, floats: Mapping[str, Any]) -> Recipe:
        return build(self.recipe, {**self.fixed, **floats})

    def freeze(self, function: Callable[..., Any], *arguments: Any) -> Frozen:
        """`function(recipe, *arguments)` as a frozen function of `(floats, *arguments)`."""
        frozen = self._trace(function, shapes(arguments))

        def trace_for_cpu() -> Any:
            with parallel.force_cpu_kernels(True):
                return self._trace(function, shapes(arguments)).digest

        if not parallel.use_cpu_kernels():
            frozen.portable_digest = remember((frozen, "portable"), trace_for_cpu)
        return frozen

    def is_unchanged(self, function: Callable[..., Any], frozen: Frozen) -> bool:
        """Whether `function` of the recipe, as it is now, still traces to `frozen`."""
        try:
            return self._trace(function, frozen.arguments[1:]).digest == frozen.digest
        except Exception:  # it traced before, so the recipe has changed
            return False

    def _trace(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Frozen:
        def attempt(floats: Mapping[str, Any]) -> Frozen:
            def run(traced: Mapping[str, Any], *rest: Any) -> Any:
                return function(self.build({**self.values, **traced}), *rest)

            return Frozen(run, floats, *arguments)

        def fails(name: str) -> bool:
            try:
                attempt({name: self.floats[name]})
            except Exception:
                return True
            return False

        try:
            return attempt(self.floats)
        except Exception as error:
            failure = error
        attempt({})  # a fault that has nothing to do with tracing is raised as it is
        if culprits := tuple(filter(fails, self.floats)):
            raise ValueError(
                f"the recipe needs the value of {', '.join(map(repr, culprits))} in Python, but "
                f"floats are traced: pass static={culprits!r} to jreg.population"
            ) from failure
        raise failure
