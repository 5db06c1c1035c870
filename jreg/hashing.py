"""SHA-256 digests of Python values by content, which are equal in every process."""

import dataclasses
import enum
import functools
import hashlib
import json
import types
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np

_FUNCTION_TYPES = types.FunctionType, types.BuiltinFunctionType, types.MethodType


class Digest(NamedTuple):
    """A digest is not `exact` if its value contains Python code, which is hashed by name alone."""

    hex: str
    exact: bool


def hash_array(array: Any) -> str:
    """The digest of an array's dtype, shape and bytes."""
    array = np.asarray(array, order="C")
    hashed = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    hashed.update(array.reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


class Encoder:
    """Converts a value to nested lists of JSON scalars. Subclasses add types in `encode_object`."""

    def __init__(self) -> None:
        self.exact = True
        self._ancestors: list[int] = []

    def compute_digest(self, value: Any) -> Digest:
        text = json.dumps(self.encode(value), check_circular=False)
        return Digest(hashlib.sha256(text.encode()).hexdigest(), self.exact)

    def encode(self, value: Any) -> Any:
        match value:
            case enum.Enum():
                return {"enum": value.name}
            case None | bool() | int() | float() | str():
                return value
            case tuple() | list():
                return list(map(self.encode, value))
            case np.integer() | np.bool_():
                return value.item()
            case np.ndarray() | np.generic() if value.dtype != object:
                return {"array": hash_array(value)}
            case np.dtype():
                return {"dtype": value.name}
            case bytes():
                return {"bytes": value.hex()}
            case Mapping() | Set():
                items = value.items() if isinstance(value, Mapping) else value
                return {"items": sorted(map(self.encode, items), key=json.dumps)}
        if id(value) in self._ancestors:
            return {"cycle": self._ancestors.index(id(value))}
        self._ancestors.append(id(value))
        try:
            return self.encode_object(value)
        finally:
            self._ancestors.pop()

    def encode_object(self, value: Any) -> Any:
        """A function or class by name, and any other object by its class and its state."""
        if isinstance(value, (type, *_FUNCTION_TYPES)):
            self.exact &= self.is_library_code(value)
            return {"code": value.__qualname__}
        if isinstance(value, functools.partial):
            return self.encode((value.func, value.args, value.keywords))
        if dataclasses.is_dataclass(value):
            state: Any = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        else:
            try:
                state = [_drop_cached(value, part) for part in value.__reduce_ex__(2)[1:3]]
            except TypeError:  # an extension type that does not expose its state
                state, self.exact = None, False
        return {"class": self.encode(type(value)), "state": self.encode(state)}

    def is_library_code(self, code: Any) -> bool:
        """Whether a function or class is identified by its name and the package versions."""
        package = (getattr(code, "__module__", None) or "").partition(".")[0]
        known = package in ("builtins", "jreg", "numpy", "optuna", "jax", "jaxlib", "ml_dtypes")
        return known and "<" not in code.__qualname__ and not isinstance(code, types.MethodType)


def hash_value(value: Any) -> Digest:
    """The digest of any value. A tuple equals a list, and a mapping's order is ignored."""
    return Encoder().compute_digest(value)


def _drop_cached(owner: Any, state: Any) -> Any:
    """Which cached properties an object holds depends on how it has been used."""
    if not isinstance(state, dict):
        return state
    attributes = {name: getattr(type(owner), str(name), None) for name in state}
    return {
        n: v for n, v in state.items() if not isinstance(attributes[n], functools.cached_property)
    }
