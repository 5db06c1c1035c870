"""The built-in recipe's defences and tangent methods."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jreg import defences, losses, tangent
from jreg.standard import choices

_IN_RAW_UNITS = ("adversarial", "robust_epsilon", "virtual_adversarial")


def learn(h: Mapping[str, Any], scale: Any) -> dict[str, Any]:
    """The inputs' scale as a hyperparameter, if a radius needs it. A run saves it."""
    if scale is None or not any(name in h for name in _IN_RAW_UNITS):
        return {}
    return {"input_scale": tuple(tuple(np.ravel(part).tolist()) for part in scale)}


def transforms(h: Mapping[str, Any], loss: losses.Loss) -> list[Any]:
    found = [tangent.random_affine(h["affine"])] if "affine" in h else []
    if (name := h.get("adversarial")) is None:
        return found
    options = _threat(h, "epsilon", "adversarial")
    options |= {"share": h["adversarial_share"]} if "adversarial_share" in h else {}
    if name == "noise":
        return [*found, defences.noise(**options)]
    steps = h.get("attack_steps") if name == "pgd" else None
    raised: Any = {} if _has_logits(h) else {"loss": loss}
    return [*found, defences.adversarial(attack=name, steps=steps, **options, **raised)]


def penalties(h: Mapping[str, Any]) -> list[Any]:
    makers: Any = {
        "input_gradient": defences.input_gradient,
        "tangent_propagation": tangent.propagation,
    }
    found = [make(h[name]) for name, make in makers.items() if name in h]
    if "virtual_adversarial" in h:
        _require(h, "virtual_adversarial", "epsilon", logits=True)
        options = {"norm": h["norm"], "scale": h.get("input_scale")}
        found.append(
            defences.virtual_adversarial(h["virtual_adversarial"], h["epsilon"], **options)
        )
    return found


def metrics(h: Mapping[str, Any], loss: losses.Loss) -> dict[str, Any] | None:
    if "robust_epsilon" not in h:
        return None
    _require(h, "robust_epsilon", logits=True)
    robust = defences.robust_accuracy(**_threat(h, "robust_epsilon", "robust_epsilon"))
    return {**loss.metrics, "robust_accuracy": robust}


def _threat(h: Mapping[str, Any], radius: str, user: str) -> dict[str, Any]:
    _require(h, user, radius, "bounds")
    scale = h.get("input_scale")
    return {"epsilon": h[radius], "bounds": h["bounds"], "norm": h["norm"], "scale": scale}


def _require(h: Mapping[str, Any], user: str, *keys: str, logits: bool = False) -> None:
    if missing := [key for key in keys if key not in h]:
        raise ValueError(f"{user} needs {' and '.join(missing)}, in the inputs' own units")
    if logits and not _has_logits(h):
        raise ValueError(f"{user} needs an output for each class, unlike this loss or model")


def _has_logits(h: Mapping[str, Any]) -> bool:
    flat = h["loss"] != "hierarchical" and "batch_ensemble" not in h
    return flat and h["loss"] in choices.TASKS["classification"]
