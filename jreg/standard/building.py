"""From the built-in recipe's hyperparameters to its model, penalties and optimiser."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import optax

from jreg import averages, checks, losses, models, optim, penalties, probes, schedules
from jreg.standard import choices, robust, targets
from jreg.training.recipe import Recipe

# Each penalty, with the keys of its further arguments.
_PENALTIES: Mapping[str, tuple[str, ...]] = {
    "l1": (),
    "l2": (),
    "elastic_net": ("l1_ratio",),
    "group_lasso": (),
    "activation_l1": (),
    "kl_sparsity": ("sparsity_target",),
    "tie_to_start": (),
}


def recipe(h: Mapping[str, Any]) -> Recipe:
    """An MLP or a CNN for `h["outputs"]` classes or targets. What `h` lacks is left out."""
    h = {"outputs": h["outputs"], **choices.with_defaults(h)}
    loss, outputs = targets.loss(h)
    loss = losses.per_member(loss, h["batch_ensemble"]) if "batch_ensemble" in h else loss
    return Recipe(
        model=_model(h, outputs),
        loss=loss,
        optimizer=_optimizer(h),
        penalties=[
            getattr(penalties, name)(h[name], *(h[key] for key in further))
            for name, further in _PENALTIES.items()
            if name in h
        ]
        + robust.penalties(h),
        transforms=robust.transforms(h, loss),
        metrics=robust.metrics(h, loss),
        precision=h.get("precision", "float32"),
        average=_average(h),
        probes=[probes.update_ratio] if h.get("record_update_ratio") else [],
    )


def _model(h: Mapping[str, Any], outputs: int) -> nn.Module:
    options = _given(h, "hidden", "dropout", "input_dropout", "dropout_kind")
    options |= {"outputs": outputs, "activation": getattr(nn, h["activation"])}
    if "dropconnect" in h and "batch_ensemble" in h:
        raise ValueError("dropconnect and batch_ensemble both replace the dense layers: choose one")
    if "dropconnect" in h:
        options["layer"] = functools.partial(models.DropConnect, rate=h["dropconnect"])
    if "batch_ensemble" in h:
        options["layer"] = functools.partial(models.BatchEnsemble, members=h["batch_ensemble"])
    elif h["loss"] == "hierarchical":
        options["head"] = models.TreeOutput
    if h["model"] == "cnn":
        return models.CNN(**options, **_given(h, "channels", "channel_dropout"))
    if not h["hidden"] and (needy := _given(h, "activation_l1", "kl_sparsity")):
        raise ValueError(f"{next(iter(needy))} needs a hidden layer")
    return models.MLP(**options)


def _optimizer(h: Mapping[str, Any]) -> optax.GradientTransformation:
    name = h["optimizer"]
    own = [key for key in ("momentum", "damping") if key in choices.CHOICES["optimizer"][name]]
    make = functools.partial(getattr(optim, name), **_given(h, *own))
    shrinking = _given(h, "weight_decay", "proximal_l1")
    if name in choices.SEARCHING:
        if unfit := [*shrinking, *_given(h, "max_norm")]:
            raise ValueError(f"{unfit[0]} would undo the line search of {name}: use a penalty")
        return make()

    def with_constraints(rate: Any) -> optax.GradientTransformation:
        after = [getattr(optim, kind)(strength, rate) for kind, strength in shrinking.items()]
        after += [optim.max_norm(h["max_norm"])] if "max_norm" in h else []
        return optax.chain(make(rate), *after) if after else make(rate)

    if h["schedule"] != "plateau":
        return with_constraints(_rate(h))
    return optim.reduce_on_plateau(
        with_constraints,
        _rate(h),
        every=h["steps_per_epoch"],
        patience=h["plateau_patience"],
        factor=h["decay_factor"],
        floor=h["lr_floor"],
    )


def _rate(h: Mapping[str, Any]) -> Any:
    """The learning rate or its schedule. Configs count in epochs, and schedules in steps."""
    name, rate, epoch = h["schedule"], h["lr"], h["steps_per_epoch"]
    warmup = h.get("warmup", 0) * epoch
    if not checks.is_traced(warmup) and warmup >= h["total_steps"]:
        raise ValueError(
            f"a warmup of {h['warmup']:g} epochs leaves none to train at the full rate"
        )
    if name == "step":
        rate = schedules.step(rate, h["decay_every"] * epoch, h["decay_factor"])
    elif name in ("exponential", "inverse_time"):
        rate = getattr(schedules, name)(rate, h["decay"] / epoch)
    elif name == "cosine":
        rate = schedules.cosine(rate, h["total_steps"] - warmup, h["lr_floor"])
    elif name in ("cyclic", "triangular"):
        shape: Any = "cosine" if name == "cyclic" else name
        rate = schedules.cyclic(rate, h["cycle"] * epoch, h["lr_floor"], shape)
    return schedules.warmup(rate, warmup) if "warmup" in h else rate


def _average(h: Mapping[str, Any]) -> Any:
    if isinstance(h.get("average"), str):
        checks.choice("average", h["average"], ("uniform",))
        return averages.uniform(h["average_from"] * h["total_steps"])
    return h.get("average")


def _given(h: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: h[name] for name in names if name in h}
