"""`attack`: the worst case for every model, and what carries over from one to another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from jreg import attacks, checks, keys
from jreg.attacks import black_box, evaluation
from jreg.attacks.running import Attacker
from jreg.robustness import targets
from jreg.robustness.outcome import Robustness, Sample
from jreg.robustness.targets import Target
from jreg.run import Run

_SHARES = np.array([0.25, 0.5, 0.75, 1])  # of a lone radius, for its curve
_SOURCES, _TRANSFER_STEPS, _PICTURED = 8, 20, 8


def attack(
    models: Any,
    x: Any,
    y: Any,
    *,
    epsilon: float | Sequence[float],
    bounds: Any,
    norm: Any = "inf",
    rows: int | None = None,
    top: int | None = None,
    ensembles: bool = False,
    seed: int = 0,
    progress: Callable[[int, int], Any] | None = None,
    **options: Any,
) -> Robustness:
    """Find each model's `attacks.worst_case` on the rows x [row, ...] with labels y [row].

    Args:
        models: a run, an ensemble, a function from a batch to logits, or a mapping of names to any
            of those. Each member of a run that didn't diverge is attacked alone.
        epsilon: the radii, in the units of x. For one, the curve has its quarters too.
        bounds: (low, high), as numbers or for each feature.
        norm: "inf" or "2".
        rows: attack only so many, drawn at random.
        top: attack only so many of a run's best settings.
        ensembles: attack each setting's ensemble, in place of its members.
        seed: fixes the rows and the attacks' draws.
        progress: called with the models done and their total.
        options: those of `worst_case`, such as `steps` and `queries`.
    """
    epsilons = evaluation.radii(epsilon)
    epsilons = epsilons if np.ndim(epsilon) else np.unique((epsilons * _SHARES).round(12))
    checks.count("seed", seed, least=0)
    found = targets.of(models, top, ensembles)
    runs = models.values() if isinstance(models, Mapping) else [models]
    origins = {run.origin(x, y) for run in runs if isinstance(run, Run)} - {None}
    notes = [f"These are {origin} rows, on which a model looks more robust." for origin in origins]
    # All rows are checked, so that an error gives a row's own number.
    shape = Attacker(found[0].subject, x, y, 0, bounds, norm=norm).threat.shape
    chosen = np.arange(shape[0])
    if rows is not None:
        checks.count("rows", rows)
        chosen = np.sort(np.random.default_rng(seed).permutation(chosen)[:rows])
        x, y = (a.iloc[chosen] if hasattr(a, "iloc") else np.asarray(a)[chosen] for a in (x, y))
    goal = {name: options[name] for name in ("abstains", "samples") if name in options}

    def attacker(target: Target) -> Attacker:
        return Attacker(target.subject, x, y, epsilons[-1], bounds, norm=norm, **goal)

    key, report = keys.key(seed), progress or (lambda done, total: None)
    report(0, len(found))
    made, transfer = _transfers(jax.random.fold_in(key, 0), found, attacker)
    tables = []
    samples: dict[str, Sample] = {}
    for done, target in enumerate(found, 1):
        others = [examples for source, examples in made if source is not target]
        worst = attacks.worst_case(
            key,
            target.subject,
            x,
            y,
            epsilons,
            bounds=bounds,
            norm=norm,
            candidates=others,
            **options,
        )
        names = {"model": target.model, "member": target.member, "seed": target.seed}
        outcome = {"fooled_at": worst.fooled_at, "fooled_by": worst.fooled_by}
        tables.append(pd.DataFrame({**names, "row": chosen, **outcome}))
        samples.setdefault(target.model, _sample(target, attacker(target), worst))
        if worst.notes and not any(note.startswith(f"{target.model}: ") for note in notes):
            notes += [f"{target.model}: {note}" for note in worst.notes]
        report(done, len(found))
    for note in notes:
        checks.notice(note)
    table, name = pd.concat(tables, ignore_index=True), attacks.inputs.norm(norm)
    return Robustness(tuple(epsilons.tolist()), name, table, transfer, samples, tuple(notes))


def _transfers(
    key: Any, found: list[Target], attacker: Callable[[Target], Attacker]
) -> tuple[list[tuple[Target, np.ndarray]], pd.DataFrame]:
    """Examples made on each group's first member, and how they fare on each group's last."""
    names = list(dict.fromkeys(target.model for target in found))[:_SOURCES]
    teams = [[target for target in found if target.model == name] for name in names]
    made, table = [], []

    def look(judge: Attacker, points: np.ndarray) -> black_box.Look:
        return judge.run(black_box.LOOK, key, np.arange(len(points)), points=points)

    judges = [attacker(team[-1]) for team in teams]
    right = [look(judge, judge.threat.x).right for judge in judges]
    for source, *_ in teams if len(found) > 1 else ():
        own = attacker(source)
        size = own.threat.radius * attacks.gradient.REACH / _TRANSFER_STEPS
        settings = {"size": size, "steps": _TRANSFER_STEPS, "restarts": 1, "random_start": True}
        points = own.run(attacks.gradient.SEARCH, key, np.arange(len(size)), **settings)
        made.append((source, points.reshape(own.threat.shape)))
        at_home = look(own, own.threat.x).right, look(own, points).fooled
        for name, judge, clean in zip(names, judges, right, strict=True):
            _, fooled, eligible = black_box.carried_over(
                points, at_home, (clean, look(judge, points).fooled)
            )
            table.append((source.model, name, fooled.sum(), eligible.sum()))
    frame = pd.DataFrame(table, columns=["source", "target", "fooled", "eligible"])
    return made, frame.assign(rate=frame["fooled"] / frame["eligible"])


def _sample(target: Target, attacker: Attacker, worst: attacks.WorstCase) -> Sample:
    """The first few rows that were right, and then fooled."""
    rows = np.flatnonzero((worst.fooled_by != "clean") & ~worst.robust)[:_PICTURED]
    clean, labels = attacker.threat.x.reshape(attacker.threat.shape)[rows], attacker.y[rows]
    names = dict(enumerate(target.classes or ()))
    before, after = (
        [names.get(n, n) for n in numbers.astype(int).tolist()]
        for numbers in (labels, worst.predictions[rows])
    )
    return Sample(clean, worst.examples[rows], before, after, worst.fooled_at[rows])
