"""`refit`: after early stopping, using the validation rows for training too."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jreg import admission, checks, provenance, trainer
from jreg.run import Run
from jreg.source import Source
from jreg.training import casting, dataset, prediction, resampling
from jreg.training.casting import Cast
from jreg.training.epoch import Data
from jreg.training.prediction import Trained
from jreg.training.recipe import Batch
from jreg.training.result import Result
from jreg.training.session import Entry, Session


def refit(
    run: Run,
    x: Any,
    y: Any,
    *,
    strategy: str = "restart",
    top: int | None = None,
    max_epochs: int | None = None,
    sample_weight: Any = None,
    extras: Any = None,
    init: Any = None,
) -> Run:
    """Train each member again on all the rows: the old training and validation rows together.

    "restart" begins from the member's first weights, and takes exactly as many steps as led to its
    best epoch. "continue" begins from its best weights, with a new optimiser, and trains until the
    loss on its old validation rows is below what those weights had on its old training rows.
    Schedules keep their old lengths in steps. The new run keeps the old validation scores, and so
    the old ranking. Source: Goodfellow, Bengio and Courville 2016, algorithms 7.2 and 7.3.

    Args:
        run: what `fit` or `load` returned. Members that diverged stay as they are.
        x, y: all the rows.
        strategy: "restart" or "continue".
        top: keep only this many of the best settings, as after a search. Default: all.
        max_epochs: the cap for "continue", which may never get there. Default: the run's epochs.
            The column `capped` says who hit it.
        sample_weight, extras, init: as for `fit`, if the run had them. They may be left out where
            it still has them: `init` unless it was loaded, the others if the rows are the same.
    """
    checks.choice("strategy", strategy, ("restart", "continue"))
    if not isinstance(run, Run) or run.record.refit:
        raise ValueError(
            "refit takes a run from jreg.fit or jreg.load that was not itself refitted"
        )
    if max_epochs is not None and strategy == "restart":
        raise ValueError('max_epochs is the cap of strategy="continue"')
    run = run if top is None else _best(run, top)
    record, source = run.record, run.source
    train = _all_rows(run, x, y, sample_weight, extras)
    refitted = Source(source.recipe, train)
    if source.valid and not refitted.includes(source.valid):
        checks.notice("refit is for all the rows, but these lack the run's validation rows")
    sizes = record.sizes.tolist()
    casts = casting.cast(source.recipe, record.population, sizes, record.options, record.schema)
    provenance.check_training(record, casts, train)
    rows = np.flatnonzero(train.weight).astype(np.int32)
    entries = [
        Entry(
            cast._replace(steps=cast.options.steps(len(rows))["steps_per_epoch"]),
            member.seed,
            len(rows),
            lambda: rows,
            None,
            None,
            cast.steps * cast.options.epochs,
        )
        for member, cast in zip(record.population, casts, strict=True)
    ]
    healthy = record.status != "diverged"
    if strategy == "continue":
        prediction.check_kept(run.trained)
    if strategy == "restart":
        old, (entries, notes) = None, _restart(run, casts, entries, init)
    else:
        old, entries, notes = _continue(run, casts, entries, max_epochs)
    session = Session(Data(train, old))
    admission.check_casts([entry.cast for entry in entries], session.data, record.encoding.x_scale)
    session.add(entries)
    networks = (cast.network for cast in casts)
    admission.check_epochs(dict(zip(session.epochs, networks, strict=True)), train, has_init=True)
    session.train({m: e.cast.options.epochs for m, e in enumerate(entries) if healthy[m]})
    for member in np.flatnonzero(~healthy).tolist():
        nothing = np.empty((0, len(session.columns(member))))
        session.results[member] = Result(run.trained[member].variables, "diverged", 0, nothing)

    outcome = trainer.outcome(session)
    if strategy == "continue":
        notes |= _ends(session, notes["target_loss"])
    # The old validation rows are training rows now, so what they score is no validation.
    names = np.array(outcome["scores"])
    kept = [strategy == "continue" or not name.startswith("valid_") for name in names]
    outcome["scores"] = tuple(
        f"old_{n}" if n.startswith("valid_") else n for n in names[kept].tolist()
    )
    outcome["history"] = outcome["history"][:, kept]
    validation = {name: c.to_numpy() for name, c in run.members[record.reported[1:]].items()}
    record = dataclasses.replace(
        record,
        **outcome,
        call=None,
        shared=None,
        keys=(),
        rows=None,
        valid_rows=None,
        valid_weights=None,
        valid_samples=None,
        search=None,
        held_out={},
        snapshots=0,
        notes=validation | notes,
        refit=strategy,
    )
    trained = [Trained.of(cast, session.results[m].variables) for m, cast in enumerate(casts)]
    return Run(record, trained, refitted, _validated_by=run)


def _best(run: Run, top: int) -> Run:
    """The run of the best settings alone."""
    checks.count("top", top)
    record, members = run.record.of_settings(sorted(run.ranking[:top]))
    initial = run.source.initial
    dropped = run.source.dropped_samples or {}
    source = dataclasses.replace(
        run.source,
        initial=initial and [initial[m] for m in members],
        dropped_samples={new: dropped[old] for new, old in enumerate(members) if old in dropped},
    )
    return Run(record, [run.trained[member] for member in members], source)


def _all_rows(run: Run, x: Any, y: Any, sample_weight: Any, extras: Any) -> Batch:
    record, old = run.record, run.source.train
    checks.check_row_order(x, sample_weight=sample_weight)
    x, y = record.schema.rows("refit's", record.encoding.rows("refit's", (x, y)))
    if (x.dtype.name, y.dtype.name) != (record.schema.x_dtype, record.schema.y_dtype):
        raise ValueError("these rows have fractions, where the run was trained on whole numbers")
    given = {"sample_weight": sample_weight, "extras": extras}
    if old and np.array_equal(old.x, x) and np.array_equal(old.y, y):
        kept = zip(given.items(), (old.weight, old.extras), strict=True)
        given = {name: earlier if value is None else value for (name, value), earlier in kept}
    for name, value in given.items():
        if value is None and name in record.given:
            raise ValueError(f"the run was trained with {name}, so refit needs it for these rows")
    return dataset.training_rows(x, y, *given.values())


def _restart(
    run: Run, casts: Sequence[Cast], entries: Sequence[Entry], init: Any
) -> tuple[list[Entry], dict[str, np.ndarray]]:
    initial = admission.initial_variables(run.source.initial if init is None else init, casts)
    if initial is None and "init" in run.record.given:
        raise ValueError("the run started from init, so a restart needs that again")
    steps = (
        run.record.best_epoch * [cast.steps for cast in casts] * (run.record.status != "diverged")
    )
    restarted = [
        _lasting(entry, max(1, -(-last // entry.cast.steps)))._replace(initial=own, last_step=last)
        for entry, last, own in zip(
            entries, steps.tolist(), initial or [None] * len(casts), strict=True
        )
    ]
    return restarted, {"refit_steps": steps}


def _continue(
    run: Run, casts: Sequence[Cast], entries: Sequence[Entry], cap: int | None
) -> tuple[Batch, list[Entry], dict[str, np.ndarray]]:
    """The old rows to watch, each member's entry, and its target."""
    record, train, valid = run.record, run.source.train, run.validation_rows()
    if not (valid or record.held_out):
        raise ValueError('strategy="continue" needs a run with validation rows')
    if train is None:
        raise ValueError("this needs the old training rows: pass data=(x, y) to jreg.load")
    bits = [record.held_out.get(member[1:]) for member in record.population]

    def trained_on(member: int) -> np.ndarray:
        usable = train.weight > 0
        if (held := bits[member]) is not None:
            usable[resampling.unpack(held)] = False
        return np.flatnonzero(usable)

    initial = admission.initial_variables(run, casts) or []
    continued, targets = [], []
    for member, (entry, trained) in enumerate(zip(entries, run.trained, strict=True)):
        rows = trained_on(member)
        (outputs,) = prediction.outputs([trained], train.x[rows], linked=False)
        targets.append(trained.score(outputs, train.y[rows], weight=train.weight[rows])["loss"])
        entry = _lasting(entry, entry.cast.options.epochs if cap is None else cap)
        held_out = None if valid else bits[member]
        continued.append(
            entry._replace(initial=initial[member], held_out=held_out, target=targets[-1])
        )
    return (
        valid or train._replace(extras=None),
        continued,
        {"target_loss": np.array(targets, np.float32).astype(float)},
    )


def _lasting(entry: Entry, epochs: int) -> Entry:
    checks.count("max_epochs", epochs)
    options = dataclasses.replace(entry.cast.options, epochs=epochs, patience=None, monitor="loss")
    return entry._replace(cast=entry.cast._replace(options=options))


def _ends(session: Session, targets: np.ndarray) -> dict[str, np.ndarray]:
    """Where the old validation rows' loss ended, and who hit the cap before it was low enough."""
    results = [session.results[member] for member in range(len(targets))]
    losses = np.array(
        [r.records[r.best_epoch - 1, 1] if r.best_epoch else np.nan for r in results], float
    )
    capped = (losses >= targets) & [result.status != "diverged" for result in results]
    if capped.any():
        checks.notice(
            f"{capped.sum()} of {len(capped)} members hit the cap before their old validation "
            "rows' loss fell to the target: see the column capped, or raise max_epochs"
        )
    return {"old_valid_loss": losses, "capped": capped}
