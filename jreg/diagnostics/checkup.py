"""All the checks on one recipe, and what their results mean."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import pandas as pd

from jreg import checks, gradcheck
from jreg.diagnostics import measurements, subject
from jreg.diagnostics.gradients import check_gradients
from jreg.training import recipe_checks
from jreg.training.dataset import Schema
from jreg.training.network import Network
from jreg.training.recipe import Batch, Recipe
from jreg.training.structure import Structure

_START_ROWS, _OVERFIT_ROWS, _FULL_BATCH_ROWS = 256, 16, 2048
_HEALTHY_RATIO = 3e-5, 3e-2  # within a factor of 30 of 1e-3
_HEALTHY_RMS = 1e-2, 1e2


class Finding(NamedTuple):
    status: Literal["ok", "warning", "fault"]
    topic: str
    text: str


@dataclasses.dataclass(frozen=True, eq=False)
class Checkup:
    """What `check` returns. `print` it to read it.

    Attributes:
        findings: one for each check.
        gradients: what `check_gradients` gave.
        layers: a row per layer, with the `rms` of its untrained outputs, the share of its units
            that are `dead` (0 for every row), and its weights' `update_ratio`.
    """

    findings: list[Finding]
    gradients: dict[str, gradcheck.Report]
    layers: pd.DataFrame

    @property
    def ok(self) -> bool:
        """Whether nothing is at fault. There may be warnings."""
        return all(finding.status != "fault" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        width = max(len(finding.topic) for finding in self.findings)
        lines = [f"{status:7}  {topic:{width}}  {text}" for status, topic, text in self.findings]
        styles = {"rms": "{:.3g}", "dead": "{:.0%}", "update_ratio": "{:.1e}"}
        formats = {name: style.format for name, style in styles.items()}
        return "\n".join([*lines, "", self.layers.to_string(na_rep="-", formatters=formats)])


def check(
    recipe: Recipe,
    x: Any,
    y: Any,
    *,
    batch_size: int | None = 128,
    steps: int = 100,
    extras: Any = None,
) -> Checkup:
    """Check a recipe's modes, gradients and starting loss, that it can overfit, and its scales.

    x, y, `batch_size` and `extras` are as for `fit`. Update ratios are means over the first
    `steps`. Source: Stanford's CS231n notes, "Before learning: sanity checks".
    """
    checks.count("steps", steps)
    checks.count("batch_size", 1 if batch_size is None else batch_size)
    trained = steps * batch_size if batch_size else _FULL_BATCH_ROWS
    data = subject.rows(recipe, x, y, extras, max(trained, _START_ROWS))
    early, few = (subject.take(data, slice(count)) for count in (trained, _OVERFIT_ROWS))
    # `fit` goes first, as it explains any fault in the recipe or the data.
    ratios = measurements.update_ratios(recipe, early, batch_size, steps)
    loss, chance, layers = measurements.start(recipe, subject.take(data, slice(_START_ROWS)))
    layers = pd.concat([layers, ratios.rename("update_ratio")], axis=1)
    gradients: dict[str, gradcheck.Report] = {}
    findings = list(_on_modes(recipe, few))
    try:
        if math.isfinite(loss):
            gradients = check_gradients(recipe, few.x, few.y, extras=few.extras)
    except (gradcheck.PrecisionError, TypeError) as error:  # it trained, so float64 is the trouble
        cause = str(error).partition("\n")[0]
        findings.append(Finding("warning", "gradient", f"not checked in float64: {cause}"))
    findings += [
        *(_on_gradient(name, report) for name, report in gradients.items()),
        _on_start(loss, chance),
        _on_overfit(recipe, few),
        *_on_layers(layers, measurements.searches(recipe, few)),
    ]
    return Checkup(findings, gradients, layers)


def _on_modes(recipe: Recipe, rows: Batch) -> Iterator[Finding]:
    """One finding, unless the model is the same in training and in evaluation."""
    network = Network(Structure(lambda h: recipe, {}, {}), Schema.of(rows))
    counts = Counter(kind for _, kind, active in set(network.layers[True]) if active)
    if faults := recipe_checks.find_mode_faults(network):
        yield Finding("fault" if recipe.check_modes else "warning", "modes", "; ".join(faults))
    elif recipe_checks.has_frozen_statistics(network):
        yield Finding("warning", "modes", "batch normalisation never updates its statistics")
    elif counts:
        active = " and ".join(f"{kind} in {count}" for kind, count in sorted(counts.items()))
        yield Finding("ok", "modes", f"training has {active} of the layers, and evaluation in none")


def _on_gradient(name: str, report: gradcheck.Report) -> Finding:
    topic, counts = f"gradient of {name}", report.counts
    if report.verdict == "unjudged":
        return Finding("warning", topic, "too small to judge: is its strength 0?")
    text = (
        f"{report.verdict}, error {report.error:.1e} in {counts['judged']} comparisons; "
        f"{counts['kinks']} crossed a kink, {counts['too small']} too small to judge"
    )
    if report.ok:
        return Finding("ok", topic, text)
    return Finding("fault", topic, f"{text}; worst in {next(iter(report.leaves))}")


def _on_start(loss: float, chance: float) -> Finding:
    text = f"{loss:.3g}, and chance is {chance:.3g}"
    if not math.isfinite(loss):
        return Finding("fault", "starting loss", f"{loss}: check the targets and the inputs' scale")
    if loss > chance + 1.5 * abs(chance):
        return Finding("warning", "starting loss", f"{text}: scale the inputs or the weights down")
    if loss < chance - 0.5 * abs(chance):
        return Finding("warning", "starting loss", f"{text}: do the inputs give the targets away?")
    return Finding("ok", "starting loss", text)


def _on_overfit(recipe: Recipe, few: Batch) -> Finding:
    topic = f"overfit {len(few.x)} rows"
    reached = measurements.overfit(recipe, few)
    if not math.isfinite(reached):
        return Finding("fault", topic, "it diverges at every rate")
    chance, least = measurements.loss_range(recipe, few)
    text = f"loss {reached:.3f}, from {chance:.3f} at chance; the goal is {least:.3f}"
    if reached - least <= 0.05 * (chance - least):
        return Finding("ok", topic, text)
    return Finding("warning", topic, f"{text}: the model is too small, or something blocks it")


def _on_layers(layers: pd.DataFrame, searches: bool) -> Iterator[Finding]:
    layers = layers.drop("input")  # the model may scale it, or read it as tokens

    def named(marks: pd.Series, text: str) -> list[str]:
        return [f"{text} in {', '.join(layers.index[marks])}"] if marks.any() else []

    rms, ratio = layers["rms"], layers["update_ratio"]
    problems = [
        *named(rms < _HEALTHY_RMS[0], "tiny"),
        *named(rms > _HEALTHY_RMS[1], "huge"),
        *named(layers["dead"] > 0.5, "mostly dead"),
    ]
    text = "; ".join(problems) or f"root mean squares from {rms.min():.2g} to {rms.max():.2g}"
    yield Finding("warning" if problems else "ok", "activations", text)

    if ratio.isna().all():
        yield Finding("fault", "update ratio", "training diverges: lower the learning rate")
        return
    problems = [
        *named(ratio < _HEALTHY_RATIO[0], "low"),
        *named(ratio > _HEALTHY_RATIO[1], "high"),
    ]
    text = f"from {ratio.min():.1e} to {ratio.max():.1e}"
    if searches:
        yield Finding("ok", "update ratio", f"{text}; the line search sets it")
    else:
        text = "; ".join([f"{text}, and about 1e-3 is healthy", *problems])
        yield Finding("warning" if problems else "ok", "update ratio", text)
