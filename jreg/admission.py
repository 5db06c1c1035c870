"""What members must pass before they train."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jreg import checks
from jreg.optim import line_search
from jreg.run import Run
from jreg.training import linen, optimizers, prediction, recipe_checks, stacking, value_checks
from jreg.training.casting import Cast, Options
from jreg.training.epoch import Data, Epoch
from jreg.training.linen import Variables
from jreg.training.network import Network
from jreg.training.population import Population
from jreg.training.recipe import Batch


def check_validation(members: Population, options: Options, validated: bool) -> None:
    """Refuse options that need validation rows, if there are none."""
    patient = any(options.overridden(setting).patience for setting in members.settings)
    if not validated and (patient or options.monitor != "loss"):
        raise ValueError(
            f"{'patience' if patient else 'monitor'} needs rows to validate on: give valid=(x, y), "
            "or resample the population with Bootstrap() or KFold(k)"
        )


def check_casts(casts: Sequence[Cast], data: Data, scale: Any) -> None:
    """Refuse rows that a recipe cannot take, wrong modes, and a line search on minibatches.

    A method may have an attribute `check_rows(x, y, scale)`, where `scale` is the encoding's.
    """
    for network in dict.fromkeys(cast.network for cast in casts):
        stacking.check_storable("the model's variables", network.variables)
        recipe_checks.check_modes(network)
        network.check_inputs("x", data.train.x)
        network.check_targets("y", data.train.y)
        recipe = network.structure.example
        scores = (getattr(score, "function", score) for score in recipe.scores.values())
        for method in (*recipe.transforms, *recipe.penalties, *scores):
            if hasattr(method, "check_rows"):
                method.check_rows(data.train.x, data.train.y, scale)
        if data.valid:
            network.check_inputs("valid x", data.valid.x)
            network.check_targets("valid", data.valid.y)
    for network in dict.fromkeys(cast.network for cast in casts if cast.steps > 1):
        _check_minibatches(network)


def check_epochs(epochs: Mapping[Epoch, Network], train: Batch, has_init: bool) -> None:
    """Refuse a training step that would narrow the rows, or whose state cannot be saved.

    This comes last, since it compiles a test of any scores that are the user's own.
    """
    extras = {
        f"extras {name}": leaf for name, leaf in stacking.get_named_leaves(train.extras).items()
    }
    names = Batch("x", "y", "", jax.tree.unflatten(jax.tree.structure(train.extras), extras))
    for epoch in epochs:
        stacking.check_storable("the optimiser's state", epoch.state.learner.optimizer)
        data = {"x": train.x, "y": train.y, **extras}
        value_checks.check_values(epoch.update, data, ("", "", "", names, ""))
    for network in dict.fromkeys(epochs.values()):
        recipe_checks.check_row_independence(network, train.y)
        is_checked = network.structure.example.check_modes and not has_init
        if is_checked and recipe_checks.has_frozen_statistics(network):
            checks.notice(
                "the model's batch normalisation keeps its initial statistics in training, so it "
                "normalises nothing: pass use_running_average=not train"
            )


def initial_variables(init: Any, casts: Sequence[Cast]) -> list[Any] | None:
    """Each member's variables from the `init` of `fit`, checked."""
    if init is None:
        return None
    if isinstance(init, Run):
        prediction.check_kept(init.trained)
        init = [trained.variables for trained in init.trained]
    given = [init] * len(casts) if isinstance(init, Mapping) else init
    if len(given) != len(casts):
        raise ValueError(f"init has variables for {len(given)} members, not {len(casts)}")

    copies: dict[tuple[int, Network], Variables] = {}

    def checked(variables: Any, cast: Cast) -> Variables:
        if (key := (id(variables), cast.network)) not in copies:
            leaves = stacking.get_named_leaves(linen.without_sown(variables))
            leaves = {name: np.array(jax.device_put(leaf)) for name, leaf in leaves.items()}
            copies[key] = stacking.restore_tree(cast.network.variables, leaves, "init")
        return copies[key]

    return list(map(checked, given, casts, strict=True))


def _check_minibatches(network: Network) -> None:
    optimizer, params = network.structure.example.optimizer, network.variables["params"]
    if line_search.searches(optimizers.infer_state_shapes(optimizer, params)):
        raise ValueError(
            "a line search needs the full batch: on a minibatch it fits the step to that batch's "
            'noise, and never settles. Pass batch_size=None, or batch_size = "full" in a config'
        )
