"""From a config to an experiment: its task, its split and scaled data, and its population."""

import math
from typing import Any

import numpy as np

from jreg import standard
from jreg.config import Config, with_batch_size
from jreg.data import sources
from jreg.data.encoding import Encoding
from jreg.experiment import Experiment
from jreg.standard import choices, robust, targets
from jreg.training.population import population
from jreg.training.recipe import RecipeFunction
from jreg.training.resampling import Bootstrap, KFold

_VALID_FRACTION = 0.2  # when nothing else would validate


def prepare(config: Config, recipe: RecipeFunction | None = None) -> Experiment:
    """Read, split and check the data, and make the population. The default recipe is built in."""
    drawn = config.settings()
    settings = drawn if recipe else list(map(config.standard, drawn))
    parts = sources.read(config.data.source)
    named = [setting.get("loss") for setting in settings]
    # In a user's own recipe, "logistic" may as well mean two classes.
    task = _task(config, [n for n in named if not recipe or n != "logistic"], parts.train[1])
    config = config.model_copy(update={"data": config.data.model_copy(update={"task": task})})
    labelled = _labelled(config, parts)
    parts = _split(config, parts, labelled)
    x, y = parts.train
    # Soft targets and attributes are probabilities already, and stay as they are.
    given = y if labelled or task == "regression" else None
    encoding = Encoding.learn(x, given, classify=labelled, scaling=config.data.scaling)
    if parts.test:  # so that a fault in it is found before the training, not after
        encoding.rows("test", parts.test)

    derived: dict[str, Any] = {
        "outputs": len(encoding.classes) if labelled else math.prod(y.shape[1:])
    }
    if recipe is None:
        derived["loss"] = choices.TASKS[task][0]
        _check_effects(config, [derived | setting for setting in settings])
        encoded = encoding.targets(y)

    def derive(setting: dict[str, Any]) -> dict[str, Any]:
        """A whole setting: for the built-in recipe, with its defaults and what the targets tell."""
        if recipe:
            return with_batch_size(derived | setting)
        setting = choices.with_defaults(derived | config.standard(setting))
        setting |= robust.learn(setting, encoding.x_scale)
        return with_batch_size(setting | targets.learn(setting, encoded, encoding.classes))

    if config.search and "seeds" not in config.population.model_fields_set:
        config.population = config.population.model_copy(update={"seeds": 1})
    wanted = config.population
    if "folds" in wanted.model_fields_set and wanted.resample != "kfold":
        raise ValueError('population.folds has no effect without resample = "kfold"')
    resamples = {"bootstrap": Bootstrap(), "kfold": KFold(wanted.folds, stratify=labelled)}
    members = population(
        map(derive, drawn),
        seeds=wanted.seeds,
        resample=resamples.get(wanted.resample),  # type: ignore[arg-type]
        static=wanted.static,
    )
    return Experiment(config, recipe or standard.recipe, members, parts, encoding, derive)


def rows_of(config: Config) -> sources.Parts:
    """The rows of a config that a run saved, split as they were."""
    whole = sources.read(config.data.source)
    return _split(config, whole, _labelled(config, whole))


def _labelled(config: Config, parts: sources.Parts) -> bool:
    return config.data.task == "classification" and math.prod(parts.train[1].shape[1:]) == 1


def _check_effects(config: Config, settings: list[dict[str, Any]]) -> None:
    for name in sorted(choices.idle_keys(list(map(choices.with_defaults, settings)))):
        raise ValueError(
            f"{config.table_of(name)}{name} has no effect with this model, loss, optimizer, "
            "schedule and these regularisers"
        )


def _task(config: Config, named: list[Any], y: np.ndarray) -> str:
    """What the config or its `named` losses say; failing those, what the targets make plain."""
    stated = {task for task, losses in choices.TASKS.items() if any(n in losses for n in named)}
    stated |= {config.data.task} if config.data.task else set()
    if len(stated) > 1:
        raise ValueError(
            f"data.task and the losses must all be of one task, not {' and '.join(sorted(stated))}"
        )
    return stated.pop() if stated else "classification" if _holds_classes(y) else "regression"


def _holds_classes(y: np.ndarray) -> bool:
    if y.dtype.kind not in "fiu":
        return True
    if math.prod(y.shape[1:]) > 1 or not (np.floor(y) == y).all():
        return False
    values = np.unique(y)
    if len(values) > 2 and (np.diff(values).max() > 2 or len(values) > len(y) / 5):
        if y.dtype.kind == "f" and len(values) > 100:
            return False
        raise ValueError(
            f"y has {len(values)} different whole numbers, which may be classes or amounts: "
            'set data.task to "classification" or "regression"'
        )
    return True


def _split(config: Config, parts: sources.Parts, classify: bool) -> sources.Parts:
    """Set rows aside for the parts that the source lacks."""
    train, valid, test = parts
    data = config.data
    if test is None and data.test_fraction:
        train, test = sources.set_aside(train, data.test_fraction, data.seed, classify)
    default = _VALID_FRACTION if config.population.resample == "none" else 0
    fraction = default if data.valid_fraction is None else data.valid_fraction
    if valid is None and fraction:
        train, valid = sources.set_aside(train, fraction, data.seed, classify)
    return sources.Parts(train, valid, test)
