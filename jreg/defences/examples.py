"""Training on perturbed rows, and validating on them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import attacks, checks, metrics
from jreg.attacks import inputs
from jreg.attacks.black_box import LOOK
from jreg.attacks.running import Attacker
from jreg.defences.units import Units, checked_by

SHARES = {"pgd": 0.5, "fast": 1.0, "fgsm": 0.5}  # each attack, and its default share of the loss
Transform = Callable[[jax.Array, Any, Any], Any]


def adversarial(
    epsilon: ArrayLike,
    bounds: Any,
    *,
    attack: str = "pgd",
    share: ArrayLike | None = None,
    steps: int | None = None,
    step_size: ArrayLike | None = None,
    norm: Any = "inf",
    scale: Any = None,
    **options: Any,
) -> Transform:
    """The transform for the objective (1 - share) · loss(x) + share · loss(attacked x).

    The `attack` is "pgd", with 7 `steps` by default (Madry et al. 2018); "fast", one step of 1.25 ε
    from a random start (Wong, Rice and Kolter 2020); or "fgsm" (Goodfellow, Shlens and Szegedy
    2015). The `share` is 1 for "fast" and otherwise a half: with no clean rows, PGD can drive a
    small network to give one answer to everything. Unless it is a plain 1, the batch has each row
    twice. `options` are the attack's: a model that is not a classifier needs its `loss`.
    """
    checks.choice("attack", attack, SHARES)
    share = SHARES[attack] if share is None else share
    if steps is not None and attack != "pgd":
        raise ValueError(f'the attack "{attack}" is one step: for more steps, use "pgd"')
    options |= {"bounds": bounds, "norm": norm, "step_size": step_size}

    def perturb(key: jax.Array, apply: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        if attack == "pgd":
            count = 7 if steps is None else steps
            return attacks.pgd(key, apply, x, y, epsilon, count, keep_best=False, **options)
        return attacks.fgsm(apply, x, y, epsilon, key=key, random_start=attack == "fast", **options)

    labelled = not callable(options.get("loss"))
    check = _check("adversarial", epsilon, bounds, norm, Units(scale), labelled)
    return checked_by(_mixed(perturb, share, Units(scale)), "adversarial", check)


def noise(
    epsilon: ArrayLike, bounds: Any, *, share: ArrayLike = 1.0, norm: Any = "inf", scale: Any = None
) -> Transform:
    """The control for `adversarial`: a step as long, in a random direction. In L∞, x ± ε.

    Source: Goodfellow, Shlens and Szegedy 2015.
    """

    def perturb(key: jax.Array, apply: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        draw = jax.random.rademacher if inputs.norm(norm) == "inf" else jax.random.normal
        step = epsilon * attacks.direction(draw(key, x.shape, jnp.float32), norm)
        return attacks.project(x + step, x, epsilon, bounds, norm)

    check = _check("noise", epsilon, bounds, norm, Units(scale), labelled=False)
    return checked_by(_mixed(perturb, share, Units(scale)), "noise", check)


def robust_accuracy(
    epsilon: ArrayLike,
    bounds: Any,
    *,
    steps: int = 10,
    norm: Any = "inf",
    scale: Any = None,
    **options: Any,
) -> metrics.ModelMetric:
    """The metric that is 1 where a row is right, and stays so under `pgd` with these `options`.

    Monitor it to stop before robustness overfits (Rice, Wong and Kolter 2020). So short an attack
    can choose an epoch, but flatters: report what `jreg.attack` finds.
    """
    units = Units(scale)
    goal = {name: options[name] for name in ("abstains", "samples") if name in options}

    def stands(key: jax.Array, apply: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        model, x = units.before(apply), units.raw(x)
        found = attacks.pgd(key, model, x, y, epsilon, steps, bounds=bounds, norm=norm, **options)
        attacker = Attacker(model, x, y, epsilon, bounds, norm=norm, **goal)
        look = functools.partial(attacker.run, LOOK, key)
        clean, attacked = (look(points=rows.reshape(len(x), -1)) for rows in (x, found))
        return clean.right & ~attacked.fooled

    checks.count("steps", steps)
    check = _check("robust_accuracy", epsilon, bounds, norm, units, labelled=True)
    return metrics.ModelMetric(checked_by(stands, "robust_accuracy", check), higher_is_better=True)


def _mixed(perturb: Callable[..., jax.Array], share: Any, units: Units) -> Transform:
    checks.share("share", share)

    def transform(key: jax.Array, apply: Any, batch: Any) -> Any:
        x = units.scaled(perturb(key, units.before(apply), units.raw(batch.x), batch.y))
        if not checks.is_traced(share) and share == 1:
            return batch._replace(x=x)
        clean = batch._replace(weight=(1 - share) * batch.weight)
        perturbed = batch._replace(x=x, weight=share * batch.weight)
        return jax.tree.map(lambda *both: jnp.concatenate(both), clean, perturbed)

    return transform


def _check(
    name: str, epsilon: Any, bounds: Any, norm: Any, units: Units, labelled: bool
) -> Callable[..., None]:
    """Check the arguments now, and give the check on the rows."""
    checks.non_negative("epsilon", epsilon)
    inputs.norm(norm)
    inputs.pair(bounds)

    def check(x: Any, y: Any, scale: Any) -> None:
        units.check(name, x, scale, bounds)
        if labelled and (inputs.labels(y) % 1).any():
            raise ValueError(f"{name} needs class labels, or else the loss to raise, as loss=")

    return check
