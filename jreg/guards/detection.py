"""A network that tells attacked rows from clean ones."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jreg import attacks, checks, losses, models, optim
from jreg.attacks.running import Attacker
from jreg.attacks.subject import Logits, Subject, by_class
from jreg.data import sources
from jreg.data.encoding import Encoding
from jreg.fitting import fit
from jreg.run import Run
from jreg.training.population import population
from jreg.training.recipe import Recipe

_HELD_OUT = 0.2


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Detected(Subject):
    """A classifier's logits z, then max z + suspicion - threshold: it abstains on what is flagged.

    Attributes:
        run: the detector's training.
        threshold: the log-odds of an attack above which a row is flagged.
    """

    run: Run
    threshold: float

    def flagged(self, x: Any) -> np.ndarray:
        """Whether the detector takes each row for an attack: [row]."""
        return _suspicion(self.run, x) > self.threshold


def detector(
    key: Any,
    classifier: Any,
    x: Any,
    y: Any,
    epsilon: float,
    *,
    bounds: Any,
    model: nn.Module | None = None,
    epochs: int = 10,
    false_alarms: float = 0.01,
    **options: Any,
) -> Detected:
    """The `classifier`, behind a `model` that `fit` trains to tell x from its `pgd` examples.

    The model has two outputs, and is a small CNN for images, else an MLP. A fifth of the rows are
    held out, to choose its epoch and the threshold that flags a share `false_alarms` of clean rows.
    `options` are the attack's. Sources: Metzen et al. 2017; Carlini and Wagner 2017, for the last
    logit, through which an attack can evade the detector.
    """
    checks.share("false_alarms", false_alarms)
    attacking, training = jax.random.split(key)
    seed = int(jax.random.randint(training, (), 0, 2**31 - 1))
    attacker = Attacker(classifier, x, y, epsilon, bounds)
    subject, clean = attacker.subject, attacker.threat.x.reshape(attacker.threat.shape)
    if subject.abstains:
        raise ValueError("this classifier abstains already, and can have no detector before it")
    options = {"steps": 10} | options
    attacked = np.asarray(attacks.pgd(attacking, subject, x, y, epsilon, bounds=bounds, **options))
    train, valid = sources.set_aside((clean, attacked), _HELD_OUT, seed, stratify=False)
    image = clean.ndim in (3, 4) and min(clean.shape[1:3]) >= 8
    chosen = model or (models.CNN if image else models.MLP)(outputs=2)

    def recipe(h: Mapping[str, Any]) -> Recipe:
        return Recipe(model=chosen, loss=losses.cross_entropy, optimizer=optim.adam(1e-3))

    def labelled(pair: sources.Pair) -> sources.Pair:
        return np.concatenate(pair), np.repeat([0, 1], len(pair[0]))

    rows, members = labelled(train), population(seeds=[seed])
    encoding = Encoding.learn(*rows, classify=True)
    run = fit(recipe, members, *rows, epochs=epochs, valid=labelled(valid), encoding=encoding)
    threshold = float(np.quantile(_suspicion(run, valid[0]), 1 - false_alarms, method="higher"))
    odds = run.ensemble().logits

    def guarded(logits: Logits) -> Logits:
        def both(x: jax.Array, key: Any) -> jax.Array:
            own, (innocent, guilty) = by_class(logits(x, key), len(x)), odds(x).T
            return jnp.column_stack([own, own.max(1) + (guilty - innocent - threshold)])

        return both

    fields = dataclasses.replace(subject, abstains=True).wrapped(guarded)
    return Detected(**fields, run=run, threshold=threshold)


def _suspicion(run: Run, x: Any) -> np.ndarray:
    innocent, guilty = run.predict_members(x)[0].T
    return guilty - innocent
