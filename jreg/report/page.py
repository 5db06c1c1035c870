"""The report's page. It has no script, and loads nothing from anywhere."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jreg import plots, tables
from jreg.report.findings import Findings
from jreg.report.pictures import Picture, drawing, picture
from jreg.report.templates import template
from jreg.results import SEEDS_AND_ROWS, Results, edge_notes
from jreg.statistics import effects

_OPEN_ROWS, _MOST_CELLS, _MOST_CHARACTERS = 20, 25_000, 100_000
_PLOTTED_ROWS, _MOST_HYPERPARAMETERS = 12, 12
_PLOTTED_EFFECTS = 30
_ROWS = {
    "test": "test rows",
    "valid": "validation rows, which also chose the epochs and the setting",
    "valid_rows": "validation rows",
    "train_rows": "training rows",
}


def render(results: Results, findings: Findings, versions: Mapping[str, str]) -> str:
    record, summary = results.record, results.summarize(findings.tested, **findings.options)
    table = tables.formatted(summary.head(_MOST_CELLS // (len(summary.attrs["labels"]) + 8)))
    intervals = findings.options.get("intervals", SEEDS_AND_ROWS)
    with drawing():
        pictures = {
            "ranking": list(_ranking(summary)),
            "effects": list(_effects(results, findings)),
            "curves": list(_curves(results, intervals)),
            "hyperparameters": list(
                _hyperparameters(results, findings.options.get("metric"), intervals)
            ),
            "ensemble": list(_ensemble(findings)),
        }
    return template("page.html").render(
        record=record,
        statuses=pd.Series(record.status).value_counts().to_dict(),
        seeds=summary.attrs["seeds"],
        notes=list(_notes(results, findings)),
        conclusion=results.conclude(findings.tested, **findings.options),
        caption=tables.caption(summary),
        heading=list(table.columns),
        rows=table.to_numpy().tolist(),
        open_rows=_OPEN_ROWS,
        left_out=len(summary) - len(table),
        pictures=pictures,
        unplotted=results.varied[_MOST_HYPERPARAMETERS:],
        findings=findings,
        ranked_by=tables.title(results.ranked_by),
        diagnosed_on=findings.diagnosis and _ROWS[findings.diagnosis.stage],
        config=_config(results, versions),
    )


def _ranking(summary: pd.DataFrame) -> Iterator[Picture]:
    if len(summary) > 1 and summary.attrs["seeds"] > 1:
        lines = min(3, 1 + len(summary.attrs["labels"]) // 3)
        size = 8.5, 1.1 + (0.1 + 0.17 * lines) * min(len(summary), _PLOTTED_ROWS)
        draw = functools.partial(plots.ranking, summary, top=_PLOTTED_ROWS)
        yield picture(draw, "The best rows, with their 95% intervals.", size)
        if "verdict" in summary:
            draw = functools.partial(plots.differences, summary, top=_PLOTTED_ROWS)
            caption = "Paired differences from the baseline. The intervals hold together at 95%."
            yield picture(draw, caption, size)


def _effects(results: Results, findings: Findings) -> Iterator[Picture]:
    settings = results.record.population.settings
    factors = effects.find_factors(settings, results.varied) or ()
    if (
        len(factors) < 2
        or results.seed_count < 2
        or effects.count_contrasts(settings, factors, (1, 2)) > _PLOTTED_EFFECTS
    ):
        return
    options = {
        n: v
        for n, v in findings.options.items()
        if n != "by" and not (n == "baseline" and findings.options.get("by"))
    }
    table = results.compute_effects(findings.tested, **options)
    caption = "Each value's effect against its reference, over all values of the other keys, and "
    caption += (
        "the interactions (×): how far two values together differ from the sum of their effects."
    )
    yield picture(
        functools.partial(plots.differences, table, top=len(table)),
        caption,
        (8.5, 1.1 + 0.27 * len(table)),
    )


def _curves(results: Results, intervals: str) -> Iterator[Picture]:
    captions = {
        results.ranked_by: "The best settings' means, with 95% bands. A dot is a member's best "
        "epoch, and a cross is where it stopped; from there it counts at its last value.",
        "train_loss": "The training loss over each epoch's batches, with dropout on.",
    }
    for score, caption in captions.items():
        if score in results.record.scores:
            draw = functools.partial(
                plots.learning_curves, results, score=score, intervals=intervals
            )
            lines = min(len(results.record.population.settings), 5) * min(
                3, 1 + len(results.varied) // 4
            )
            yield picture(draw, caption, (4.9, 3.1 + 0.17 * lines))


def _hyperparameters(results: Results, metric: str | None, intervals: str) -> Iterator[Picture]:
    metric = metric and metric.removeprefix("test_")
    for name in results.varied[:_MOST_HYPERPARAMETERS]:
        draw = functools.partial(
            plots.hyperparameter, results, name, metric=metric, intervals=intervals
        )
        yield picture(draw, f"Each setting's score against {name}.")


def _ensemble(findings: Findings) -> Iterator[Picture]:
    if (diagnosis := findings.diagnosis) is None:
        return
    if len(diagnosis.curve) > 1:
        draw = functools.partial(plots.ensemble_curve, diagnosis)
        caption = "v is one member's squared error, and c the covariance of two members' errors."
        yield picture(draw, caption)
        scores = diagnosis.curve.drop(columns=["size", "squared_error", "expected_error"])
        for score in [name for name in scores if name != "loss"][:1]:
            if not np.allclose(scores[score], diagnosis.curve["squared_error"], 1e-4, 0):
                caption = "The mean score of ensembles of k of these members."
                yield picture(functools.partial(draw, score=score), caption)
    if diagnosis.calibration:
        caption = "Calibration, in bins of equally many predictions. For classes, this is the top "
        caption += "class's probability against how often it is right."
        yield picture(functools.partial(plots.calibration, diagnosis), caption)


def _notes(results: Results, findings: Findings) -> Iterator[str]:
    record = results.record
    yield from edge_notes(record)
    if diverged := int((record.status == "diverged").sum()):
        yield f"{diverged:,} diverged. They are in no mean, and their settings rank after the rest."
    if pruned := sum((record.search or {}).get("pruned", ())):
        yield f"{pruned:,} trials were pruned, and have the scores of the few epochs that they ran."
    if findings.tested and findings.tested.stage != "test":
        yield f"The rows that were given as a test are {_ROWS[findings.tested.stage]}."
    if record.refit:
        yield "This run was refitted on all rows. Its validation scores are from before that."
    if "capped" in record.notes and (capped := int(record.notes["capped"].sum())):
        yield f"{capped:,} hit the cap before their old validation rows' loss fell to the target."
    if record.encoding.y_scale:
        yield "Scores are in units of the target's standard deviation."


def _config(results: Results, versions: Mapping[str, str]) -> str:
    record, search = results.record, results.record.search or {}
    first = record.population.settings[0]
    parts = {
        "config": record.config,
        "search": {name: search[name] for name in ("strategy", "space") if search},
        "shared by all settings": {k: v for k, v in first.items() if k not in results.varied},
        "fit": {**vars(record.options), "snapshots": record.snapshots, "resample": record.resample},
        "versions": versions,
    }

    def lines(name: str, table: Any) -> Iterator[str]:
        table = table if isinstance(table, Mapping) else {"notes": table}
        nested = {k: v for k, v in table.items() if isinstance(v, Mapping) and name.count(".") < 1}
        if plain := [(k, v) for k, v in table.items() if k not in nested and v is not None]:
            yield f"[{name}]"
            for key, value in plain:
                yield f"{key} = {json.dumps(value, ensure_ascii=False, default=str)[:2000]}"
            yield ""
        for key, value in nested.items():
            yield from lines(f"{name}.{key}", value)

    text = "\n".join(line for name, part in parts.items() if part for line in lines(name, part))
    return text[:_MOST_CHARACTERS].strip()
