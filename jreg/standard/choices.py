"""The built-in recipe's choices, and the keys and defaults that each brings with it."""

from collections.abc import Mapping
from typing import Any

from jreg import checks

Keys = Mapping[str, Any]  # to their defaults; None means that the key is left out unless given

_STEPPED: Keys = {"weight_decay": None, "proximal_l1": None, "max_norm": None, "warmup": None}
_SOFT: Keys = {"label_smoothing": None}

# The first option of each is its default.
CHOICES: Mapping[str, Mapping[str, Keys]] = {
    "model": {
        "mlp": {"hidden": (256, 256)},
        "cnn": {"hidden": (), "channels": (16, 32), "channel_dropout": None},
    },
    "activation": {name: {} for name in ("relu", "gelu", "silu", "elu", "tanh", "sigmoid")},
    "optimizer": {
        "adam": _STEPPED,
        "sgd": _STEPPED,
        "momentum": {**_STEPPED, "momentum": 0.9},
        "nesterov": {**_STEPPED, "momentum": 0.9},
        "adagrad": _STEPPED,
        "rmsprop": _STEPPED,
        "newton": {"damping": None},
        "newton_cg": {"damping": None},
        "bfgs": {},
        "lbfgs": {},
    },
    "schedule": {
        "constant": {},
        "step": {"decay_every": 10.0, "decay_factor": 0.5},
        "exponential": {"decay": 0.1},
        "inverse_time": {"decay": 0.1},
        "cosine": {"lr_floor": 0.0},
        "cyclic": {"cycle": 10.0, "lr_floor": 0.0},
        "triangular": {"cycle": 10.0, "lr_floor": 0.0},
        "plateau": {"plateau_patience": 5.0, "decay_factor": 0.5, "lr_floor": 0.0},
    },
    "loss": {
        "cross_entropy": {**_SOFT, "class_weights": None},
        "hinge": {},
        "squared_hinge": {},
        "hierarchical": {"tree": "huffman"},
        "logistic": {},
        "squared": {},
        "absolute": {},
        "huber": {"huber_delta": 1.0},
        "gaussian": {},
        "binned": {**_SOFT, "bins": None},
    },
}
SEARCHING = ("newton", "newton_cg", "bfgs", "lbfgs")  # these have no learning rate
# The first loss of each task is its default.
TASKS = {
    "classification": ("cross_entropy", "hinge", "squared_hinge", "hierarchical"),
    "multilabel": ("logistic",),
    "regression": ("squared", "absolute", "huber", "gaussian", "binned"),
}
# Keys that adjust a regulariser, under the keys that switch it on.
_ADJUSTING: Mapping[str, Keys] = {
    "elastic_net": {"l1_ratio": 0.5},
    "kl_sparsity": {"sparsity_target": 0.05},
    "dropout": {"dropout_kind": None},
    "input_dropout": {"dropout_kind": None},
    "adversarial": {"epsilon": None, "bounds": None, "norm": "inf", "adversarial_share": None},
    "virtual_adversarial": {"epsilon": None, "norm": "inf"},
    "robust_epsilon": {"bounds": None, "norm": "inf"},
}


def with_defaults(h: Mapping[str, Any]) -> dict[str, Any]:
    """`h`, with every value that the recipe will read, bar those that come from the data."""
    full = dict(h)
    for name, options in CHOICES.items():
        # A saved run can name nothing but these options.
        checks.choice(name, full.setdefault(name, next(iter(options))), options)
    return full | {k: v for k, v in _used(full).items() if k not in full and v is not None}


def idle_keys(settings: list[dict[str, Any]]) -> set[str]:
    """Keys that have no effect in any of the settings, such as `decay` with no schedule."""
    brought = [keys for options in CHOICES.values() for keys in options.values()]
    conditional = {"lr", "average_from", "attack_steps"}.union(*brought, *_ADJUSTING.values())
    idle = conditional.intersection(set().union(*settings)).difference(*map(_used, settings))
    scheduled = any(setting["schedule"] != "constant" for setting in settings)
    searching = all(setting["optimizer"] in SEARCHING for setting in settings)
    return idle | {"schedule"} if scheduled and searching else idle


def _used(h: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that the choices in `h` bring with them."""
    brought = [options[h[name]] for name, options in CHOICES.items()]
    brought += [keys for name, keys in _ADJUSTING.items() if name in h]
    brought += [{"average_from": 0.5}] if h.get("average") == "uniform" else []
    brought += [{"attack_steps": None}] if h.get("adversarial") == "pgd" else []
    brought += [] if h["optimizer"] in SEARCHING else [{"lr": 1e-3}]
    return {name: default for keys in brought for name, default in keys.items()}
