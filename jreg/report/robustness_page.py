"""The page for what `jreg.attack` found."""

import functools
from typing import Any

import pandas as pd

from jreg import plots
from jreg.report.pictures import drawing, picture
from jreg.report.templates import template

_PICTURED_MODELS = 6
_STAGES = {"clean": "wrong when clean", "": "stood"}


def render(found: Any) -> str:
    fooled = [name for name, sample in found.samples.items() if len(sample.clean)]
    sources, caption = found.transfer["source"].nunique(), "Accuracy against ε, with 95% bands."
    with drawing():
        curve = [picture(functools.partial(plots.robustness, found), caption, (8.5, 3.6))]
        caption = "The share of the examples that carry over, and the counts that it comes from."
        size = 8.5, 1.8 + 0.45 * sources
        draw = functools.partial(plots.transfer, found)
        transfer = [picture(draw, caption, size)] if sources else []
        examples = [
            picture(functools.partial(plots.adversarial, found, model=name), name, (8.5, 3.4))
            for name in fooled[:_PICTURED_MODELS]
        ]
    shares = pd.crosstab(found.rows["model"], found.rows["fooled_by"], normalize="index")
    order = ["clean", "pgd", "auto-pgd", "targeted", "transfer", "square", ""]
    shares = shares.reindex(index=list(found.samples), columns=order, fill_value=0)
    return template("robustness_page.html").render(
        found=found,
        stages=shares.rename(columns=_STAGES).map("{:.1%}".format).reset_index(),
        curve=curve,
        transfer=transfer,
        examples=examples,
    )
