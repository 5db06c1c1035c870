"""What `jreg.attack` is given, as named groups of models."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jreg import tables
from jreg.attacks import Subject
from jreg.run import Run


class Target(NamedTuple):
    """One model to attack."""

    model: str  # the name of its group, such as a setting
    member: int
    seed: int
    subject: Subject
    classes: Any  # the outputs' labels, or None


def of(given: Any, top: int | None, ensembles: bool) -> list[Target]:
    """Every model in a run, an ensemble or a function, or in a mapping of names to those."""
    named = given if isinstance(given, Mapping) else {"": given}
    if not named:
        raise ValueError("there are no models to attack")
    found = []
    for name, model in named.items():
        if isinstance(model, Run):
            found += _of_run(model, str(name), top, ensembles)
        else:
            classes = model.parts[0].encoding.classes if hasattr(model, "parts") else None
            found.append(Target(str(name) or "model", 0, 0, Subject.of(model), classes))
    if not all(target.subject.classifies for target in found):
        raise ValueError("robust accuracy needs a classifier, which gives each row one class")
    return found


def _of_run(run: Run, prefix: str, top: int | None, ensembles: bool) -> list[Target]:
    population, classes = run.record.population, run.record.encoding.classes
    columns = {key: [s.get(key) for s in population.settings] for key in run.varied}
    texts = {key: tables.values(column, key) for key, column in columns.items()}
    found, names = [], set()
    for team in run.teams(len(population.settings) if top is None else top):
        setting = population.members[team[0]].setting
        own = [f"{k}={texts[k][setting]}" for k in texts if k in population.settings[setting]]
        name = ", ".join(filter(None, [prefix, *own])) or "model"
        names.add(name := f"{name}, setting {setting}" if name in names else name)
        for members in [team] if ensembles else [[member] for member in team]:
            subject, seed = Subject.of(run.ensemble(members)), population.members[members[0]].seed
            found.append(Target(name, members[0], seed, subject, classes))
    return found
