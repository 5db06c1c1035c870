"""The answer to "what helps, and by how much?", in a sentence or two."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jreg import tables


def describe_effects(effects: pd.DataFrame) -> str:
    """A sentence for each key of a table of main effects, and what would settle unclear ones."""
    sentences, unclear_rows = [], []
    for key, rows in effects.groupby("key", sort=False):
        *values, reference = tables.values([*rows["value"], rows["reference"].iloc[0]], key)
        labels = [f"{key} {value}" for value in values]
        sentence, unclear_row = _describe(rows, labels, key, f"{key} {reference}", effects.attrs)
        sentences.append(sentence)
        unclear_rows += [] if unclear_row is None else [(key, unclear_row)]
    if unclear_rows:
        key, row = min(unclear_rows, key=lambda pair: pair[1].get("growth_needed", 0))
        sentences.append(
            _describe_sample_size(row, f"For {key}, the" if len(sentences) > 1 else "The")
        )
    return " ".join(filter(None, sentences))


def describe_summary(summary: pd.DataFrame) -> str:
    """What a summary says of its best row, against its baseline if it has one."""
    attrs, labels = summary.attrs, tables.label_rows(summary)
    shown, best = attrs["shown"], summary.iloc[0]
    if "verdict" in summary and len(summary) > 1 and attrs["seeds"] > 1:
        is_other = (summary["verdict"] != "baseline").to_numpy()
        others = [label for label, other in zip(labels, is_other, strict=True) if other]
        subject = others[0] if len(others) == 1 else "the choice of setting"
        sentence, unclear_row = _describe(
            summary[is_other], others, subject, labels[is_other.argmin()], attrs
        )
        advice = "" if unclear_row is None else _describe_sample_size(unclear_row, "The")
        return " ".join(filter(None, [sentence, advice]))
    value = _format_interval(best[shown], best[f"{shown}_low"], best[f"{shown}_high"])
    opening = f"{labels[0]} ranks first, and its" if len(summary) > 1 else "the"
    ending = " One seed gives no interval and no verdict." * (attrs["seeds"] == 1)
    return _capitalize(f"{opening} {_name_score(shown)} is {value}.{ending}")


def _describe(
    rows: pd.DataFrame, labels: Sequence[str], subject: Any, reference: str, attrs: Any
) -> tuple[str, pd.Series | None]:
    """A sentence on some differences from one reference; if all are unclear, the best too."""
    name, verdicts = f"{attrs['shown']}_diff", rows["verdict"].to_numpy()
    for verdict in ("better", "worse"):
        if (verdicts == verdict).any():
            index = int(np.where(verdicts == verdict, rows[name].abs(), -1).argmax())
            mean, *ends = (rows[f"{name}{end}"].iloc[index] for end in ("", "_low", "_high"))
            size = _format_interval(abs(mean), *sorted(np.abs(ends)))
            change = (
                f"{'raises' if mean > 0 else 'lowers'} the {_name_score(attrs['shown'])} by {size}"
            )
            rest = ", and no other value detectably helps" * (verdict == "worse" and len(rows) > 1)
            return _capitalize(f"{labels[index]} {change}, compared with {reference}{rest}."), None
    if (verdicts == "unknown").any():
        return _capitalize(f"{subject} has no verdict without the scored rows."), None
    score = _name_score(attrs["shown"])
    if (verdicts == "equivalent").all():
        return _capitalize(f"{subject} changes the {score} by less than {attrs['margin']:g}."), None
    sentence = _capitalize(f"{subject} makes no detectable difference to the {score}.")
    candidates = rows[(verdicts == "unclear") & (rows["p_value"] >= 0.05)]
    if "growth_needed" not in rows or not candidates["growth_needed"].notna().any():
        return sentence, None
    return sentence, candidates.iloc[candidates["growth_needed"].argmin()]


def _describe_sample_size(row: pd.Series, opening: str) -> str:
    """Which source of variance dominates, and how much more of it would settle a difference."""
    if pd.isna(source := row["limited_by"]):
        return ""
    if (needed := row[f"{source}_needed"]) < np.inf:
        amount = f"about {_round(needed):,} {source}"
    elif row["growth_needed"] < np.inf:
        amount = f"about {_round(row['growth_needed']):,} times the seeds and the rows"
    else:
        return ""
    return f"{opening} {source} limit the precision: a difference of the size seen needs {amount}."


def _format_interval(mean: float, low: float, high: float) -> str:
    """With the interval's width to two or three digits, and enough to show its ends' signs."""
    if np.isnan(low) or low == high:
        return f"{mean:.4g}"
    smallest = min(value for value in ((high - low) / 2, abs(low) * 10, abs(high) * 10) if value)
    decimals = min(max(1 - math.floor(math.log10(smallest)), 0), 12)
    return f"{mean:.{decimals}f} (95%: {low:.{decimals}f} to {high:.{decimals}f})"


def _name_score(score: str) -> str:
    stage, _, name = tables.title(score).partition(" ")
    return f"{ {'valid': 'validation', 'train': 'training'}.get(stage, stage) } {name}"


def _round(count: float) -> int:
    """Up, to two significant digits."""
    unit = 10 ** max(math.floor(math.log10(count)) - 1, 0)
    return math.ceil(count / unit) * unit


def _capitalize(text: str) -> str:
    return text[:1].upper() + text[1:]
