"""Setting a Linen module's training or evaluation mode, and observing its effect on layers."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import flax.linen as nn

from jreg.models.noise import DropConnect, Dropout, given_input, is_off

FLAGS = {
    **dict.fromkeys(("train", "training", "is_training", "is_train"), True),
    **dict.fromkeys(("deterministic", "use_running_average", "inference"), False),
}
"""The names of mode flags, and each one's value in training."""

_inspect_signature = functools.lru_cache(maxsize=256)(inspect.signature)


class Layer(NamedTuple):
    """A layer that has a mode. It is `active` if it drew a mask or updated its statistics."""

    path: str
    kind: str  # "dropout" or "batch normalisation"
    active: bool


def get_mode_arguments(module: nn.Module, train: bool) -> dict[str, bool]:
    """The mode flags that `module.__call__` names, unless the module has fixed them as fields."""
    names = _get_signature(module).parameters
    unset = (name for name in FLAGS if name in names and vars(module).get(name) is None)
    return {name: train == FLAGS[name] for name in unset}


def set_mode_fields(module: nn.Module, train: bool) -> nn.Module:
    """`module` with the flags that are its fields set, or cleared if `__call__` takes them too."""
    parameters = _get_signature(module).parameters
    values: Any = {
        n: None if n in parameters else train == FLAGS[n] for n in _get_flag_fields(module)
    }
    return module.clone(**values) if values else module


def call_with_flags[Result](
    module: nn.Module, train: bool, x: Any, call: Callable[..., Result]
) -> Result:
    """`call(module, x, *flags)`, such as `Module.apply`, with the mode flags of `__call__`.

    A module without any flag is a wrapper, such as `nn.Sequential`: the outermost modules in it
    that have flags get those that it leaves out.
    """
    if not (flags := get_mode_arguments(module, train)):
        if _get_flag_fields(module):
            return call(module, x)
        with nn.intercept_methods(_ModeInjector(train)):
            return call(module, x)
    # Lifted transforms disagree: `nn.remat` needs a static flag by position, `nn.jit` by either.
    bound = _get_signature(module).bind_partial(module, x, **flags)
    bound.apply_defaults()
    names = list(bound.arguments)
    for name in names[max(map(names.index, flags)) + 1 :]:
        del bound.arguments[name]
    try:
        return call(*bound.args, **bound.kwargs)
    except Exception as error:
        with contextlib.suppress(Exception):
            return call(module, x, **flags)
        raise error


@contextlib.contextmanager
def record_layers() -> Iterator[list[Layer]]:
    """Collect a `Layer` for each call in the block to batch normalisation or nonzero dropout."""
    layers: list[Layer] = []

    def record(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name != "__call__" or not (kind := _get_kind(module)):
            return method(*args, **kwargs)
        old_mean, old_key_count = _get_state(module)
        outputs = method(*args, **kwargs)
        mean, key_count = _get_state(module)
        if isinstance(module, nn.Dropout):  # which may be given a key of the caller's
            active = outputs is not given_input(args, kwargs)
        elif isinstance(module, nn.BatchNorm):
            active = mean is not old_mean
        else:
            active = key_count > old_key_count
        layers.append(Layer("/".join(module.path) or type(module).__name__, kind, active))
        return outputs

    with nn.intercept_methods(record):
        yield layers


class _ModeInjector:
    """An interceptor that supplies the flags which a wrapper does not pass on."""

    def __init__(self, train: bool) -> None:
        self._train, self._is_nested = train, False

    def __call__(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        is_outermost_call = context.method_name == "__call__" and not self._is_nested
        if not (is_outermost_call and (flags := get_mode_arguments(module, self._train))):
            return method(*args, **kwargs)
        given = _get_signature(module).bind_partial(module, *args, **kwargs).arguments
        self._is_nested = True
        try:
            return method(*args, **{n: v for n, v in flags.items() if n not in given}, **kwargs)
        finally:
            self._is_nested = False


def _get_signature(module: nn.Module) -> inspect.Signature:
    return _inspect_signature(type(module).__call__)


def _get_flag_fields(module: nn.Module) -> list[str]:
    return [name for name in FLAGS if isinstance(vars(module).get(name, ...), bool | None)]


def _get_kind(module: nn.Module) -> str | None:
    if isinstance(module, nn.BatchNorm):
        return "batch normalisation"
    if isinstance(module, nn.Dropout | Dropout | DropConnect):
        return None if is_off(module.rate) else "dropout"
    if isinstance(module, nn.MultiHeadDotProductAttention):
        return None if is_off(module.dropout_rate) else "dropout"
    return None


def _get_state(module: Any) -> tuple[Any, int]:
    """What an active call changes: the array of the running mean, or the count of keys drawn."""
    counters = module.scope.rng_counters.values()
    key_count = sum(count for count in counters if not isinstance(count, Mapping))
    return module.get_variable("batch_stats", "mean"), key_count
