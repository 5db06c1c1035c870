"""What a search found."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
lazy from optuna.trial import TrialState, create_trial

from jreg.run import Run
from jreg.search import bayesian, spaces


class Search:
    """What `tune` returns. `Search(jreg.load(folder, recipe))` opens a saved one.

    Attributes:
        run: a setting for each trial, with its weights, history, ensembles and report.
    """

    def __init__(self, run: Run) -> None:
        if run.record.search is None:
            raise ValueError("this run is not from a search")
        self.run = run
        self._about: Mapping[str, Any] = run.record.search

    def __repr__(self) -> str:
        best = {name: self.best.get(name) for name in self._about["space"]}
        return f"<Search of {len(self._about['values'])} trials, best {best}>"

    def _repr_html_(self) -> str:
        return self.run._repr_html_()

    @property
    def best(self) -> dict[str, Any]:
        """The best trial's setting. Its score flatters it, since that score chose it."""
        return dict(self.run.record.population.settings[self.run.ranking[0]])

    @property
    def edges(self) -> dict[str, str]:
        """The hyperparameters whose best value is at the "low" or "high" edge of its range."""
        return dict(self._about["edges"])

    @property
    def trials(self) -> pd.DataFrame:
        """`run.summary()`, with the `round` that each trial started in, its longest member's
        `epochs_run`, whether it was `pruned`, and the `seconds` after which it ended."""
        record, summary = self.run.record, self.run.summary()
        more = {name: self._about[name] for name in ("round", "pruned", "seconds")}
        more["epochs_run"] = record.epochs.reshape(len(summary), -1).max(1)
        order = summary["setting"].to_numpy()
        table = summary.rename(columns={name: f"h_{name}" for name in more})
        table.attrs["labels"] = [f"h_{n}" if n in more else n for n in summary.attrs["labels"]]
        return table.assign(**{name: np.asarray(column)[order] for name, column in more.items()})

    def study(self, storage: Any = None) -> Any:
        """The trials as a new Optuna study, with a value for each epoch.

        With a `storage` such as "sqlite:///study.db", `optuna-dashboard` can open it.
        """
        run, about = self.run, self._about
        dimensions = {name: spaces.parse(name, given) for name, given in about["space"].items()}
        distributions = bayesian.distributions(dimensions)
        table, history = run.summary(intervals="seeds").set_index("setting"), run.history
        scores = table[run.ranked_by].mask(table["diverged"] > 0).fillna(run.record.sign * np.inf)
        setting = run.members["setting"].to_numpy()[history["member"]]
        curves = history.groupby([setting, "epoch"])[run.ranked_by].mean()
        study = bayesian.new_study(run.record.sign, storage=storage)
        study.add_trials(
            create_trial(
                state=TrialState.PRUNED if about["pruned"][trial] else TrialState.COMPLETE,
                value=scores[trial],
                params={name: bayesian.label(value) for name, value in values.items()},
                distributions=distributions,
                intermediate_values=curves[trial].to_dict(),
            )
            for trial, values in enumerate(about["values"])
        )
        return study
