"""A trained population: its scores on new rows, its report and its folder."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jreg import checks, report, scoring, storage, validation_samples
from jreg.data import tables
from jreg.data.encoding import Encoding
from jreg.ensembles import Diagnosis
from jreg.ensembles.parts import Part
from jreg.predicting import Predictors
from jreg.report import Findings
from jreg.results import SEEDS_AND_ROWS, Tested
from jreg.statistics import RowSamples
from jreg.tables import MISSING_ROWS
from jreg.training import dataset, stacking
from jreg.training.recipe import Batch

HELD_OUT_PREDICTIONS = "held_out_predictions"
_REPORTED_ROWS, _REPORTED_ELEMENTS = 20_000, 2_000_000  # of predictions: enough for a plot
_REPORTED_SETTINGS = 8  # make up the report's ensemble, if each has only one seed

type Pair = tuple[Any, ...]  # inputs, targets and perhaps weights, as a user gives them
TestRows = tuple[Batch, str]  # checked, and with what to call them
Reporting = bool | Mapping[str, Any]
"""Whether a run's folder gets a report, or the options of `Run.report` for it."""


@dataclasses.dataclass(repr=False, eq=False)
class Run(Predictors):
    """What `fit` and `load` return. Members are numbered as the rows of `members`.

    `Results` has its tables, and `Predictors` its predictions and ensembles.
    """

    _findings: Findings | None = None  # from a folder
    _validated_by: Run | None = None  # the run that this is a refit of

    def summary(
        self,
        test: Pair | None = None,
        *,
        metric: str | None = None,
        baseline: Any = None,
        by: str | Sequence[str] | None = None,
        groups: Any = None,
        intervals: str = SEEDS_AND_ROWS,
        margin: float | None = None,
    ) -> pd.DataFrame:
        """A row per setting, best first, with 95% intervals over the seeds and the scored rows.

        Args:
            test: `(x, y)` or `(x, y, weights)`. `test_*` is a single member's mean score on those
                rows, and `ensemble_test_*` is that of the setting's ensemble. They never rank.
            metric: the score to compare, such as "accuracy". Its validation value then ranks.
            baseline: the row to compare the others with: a dict of some of its values, one of them
                alone, or its setting's number. See `statistics.compare_scores`.
            by: hyperparameters to group by. Within a seed, a group's settings are averaged.
            groups: a label per test row, if rows with one label are not independent.
            intervals: "seeds" makes them cover the seeds alone, and so hold only for these rows.
            margin: a difference whose interval is inside ± this is "equivalent".
        """
        tested = self.score_test(test, groups)
        return _notice_missing(self.summarize(tested, metric, baseline, by, intervals, margin))

    def effects(
        self, test: Pair | None = None, *, groups: Any = None, **options: Any
    ) -> pd.DataFrame:
        """For a grid, a row for each value's main effect, then for each interaction of two.

        Effects are measured from the values of `baseline`, by default the first setting. `test`,
        `groups`, `metric`, `baseline`, `intervals` and `margin` are as for `summary`.
        """
        return _notice_missing(self.compute_effects(self.score_test(test, groups), **options))

    def conclusion(self, test: Pair | None = None, *, groups: Any = None, **options: Any) -> str:
        """What helps and by how much, in a sentence or two. It takes `summary`'s arguments."""
        return self.conclude(self.score_test(test, groups), **options)

    def score_test(self, test: Pair | None, groups: Any = None) -> Tested | None:
        """The scores of each member, and of each setting's ensemble, for `summarize`."""
        if test is None and groups is not None:
            raise ValueError(
                "groups labels the test rows: give test too, or use fit(valid_groups=)"
            )
        rows = self._test_rows(test)
        return rows and self._tested(*rows, _encode_groups(test, groups, rows[0]))

    @functools.cached_property
    def valid_samples(self) -> RowSamples | None:
        """The saved ones, or else they are computed once, from the weights and the rows."""
        if self.record.valid_samples or self._validated_by:
            return self.record.valid_samples or self._validated_by.valid_samples  # type: ignore[union-attr]
        if self.record.refit or (self.record.keep and self.source.dropped_samples is None):
            return None
        return validation_samples.compute_samples(
            self.record, self.trained, self.source, self._healthy()
        )

    def score_members(self, x: Any, y: Any, weights: Any = None) -> pd.DataFrame:
        """`members`, with each one's scores on these rows as `test_*`: NaN if it diverged."""
        tested = self._tested(*self._test_rows((x, y, weights)))  # type: ignore[misc]
        return self.members.join(tested.singles.add_prefix(f"{tested.stage}_"))

    def diagnose(
        self, test: Pair | None = None, members: Any = None, *, top: int | None = None
    ) -> Diagnosis:
        """`Ensemble.diagnose` for some members, on test rows or else on the validation rows."""
        return self._diagnose(self._test_rows(test), self._choose(members, top))

    def report(
        self, file: str | os.PathLike[str], test: Pair | None = None, **options: Any
    ) -> Path:
        """Write one self-contained HTML page. `test` and `options` are those of `summary`."""
        return report.write_page(self, self._find(test, **options), Path(file))

    def save(
        self,
        folder: str | os.PathLike[str],
        report: Reporting = True,
        *,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Write the run, with any more `files`, to a new or empty folder. The data is left out."""
        self.write(Path(folder), files)
        self.save_report(folder, report)

    def write(
        self, folder: Path, files: Mapping[str, bytes] | None = None, replace: bool = False
    ) -> None:
        """`save`, without the report. It may `replace` a run of some of the same members."""
        train = self.source.train
        rows = self.record.rows or dataset.digest(train and train._replace(extras=None))
        # A run with `keep` may be given more seeds, when its dropped members cannot be scored.
        samples = self.valid_samples if self.seed_count > 1 or self.record.keep else None
        manifest, arrays = dataclasses.replace(
            self.record, rows=rows, valid_samples=samples
        ).stored()
        if self.record.held_out:
            arrays[HELD_OUT_PREDICTIONS] = self.predict_held_out()
        trees = [(member, 0, trained.variables) for member, trained in enumerate(self.trained)]
        trees += [
            (m, *pair) for m, kept in sorted(self._snapshots.items()) for pair in kept.items()
        ]
        weights = stacking.stack_trees("variables", trees)
        exports = {storage.MEMBERS: self.members, storage.HISTORY: self.history}
        csv = {name: tables.to_csv(table) for name, table in exports.items()} | dict(files or {})
        storage.write(folder, manifest, weights, arrays, csv, replace)

    def save_report(self, folder: str | os.PathLike[str], reporting: Reporting) -> None:
        """Write the report, and what is needed to make it again, into this run's folder."""
        if reporting is not False:
            options = {} if reporting is True else reporting
            report.write_into(self, self._find(**options), Path(folder))

    def origin(self, x: Any, y: Any) -> str | None:
        """Whether these are the run's "training" or "validation" rows, as far as it can tell."""
        return self._origin(*self._encoded((x, y))[:2])

    def _encoded(self, test: Pair) -> Batch:
        return self.record.encoding.encode_batch(self.record.schema, "test", test)

    def _origin(self, x: np.ndarray, y: np.ndarray) -> str | None:
        found = self.source.origin(x, y) or self.record.origin(x, y)
        return found and {"train": "training", "valid": "validation"}[found]

    def _test_rows(self, test: Pair | None) -> TestRows | None:
        if test is None:
            return None
        x, y, *_ = rows = self._encoded(test)
        for network in {trained.network for trained in self.trained}:
            network.check_targets("test", y)
        record, origin = self.record, self._origin(x, y)
        chose = (
            origin == "validation" or record.refit or (record.held_out and not record.valid_rows)
        )
        stage = f"{origin[:5]}_rows" if origin and chose else "test"
        if origin:
            checks.notice(
                f"the rows given as a test, scored as {stage}_*, are the run's {origin} rows"
            )
        return rows, stage

    def _tested(self, rows: Batch, stage: str, groups: np.ndarray | None = None) -> Tested:
        has_intervals = self.seed_count > 1
        singles, ensembles = scoring.Scorer(rows, groups).score(
            self.trained,
            self._healthy(),
            ensemble_count=len(self.record.population.settings),
            bootstrap=has_intervals,
        )
        samples = (singles.samples, ensembles.samples) if has_intervals else ()
        return Tested(stage, singles.table, ensembles.table, *samples)

    def _diagnose(
        self, test: TestRows | None, members: list[int], most: int | None = None
    ) -> Diagnosis:
        ensemble = self.ensemble(members)
        if test is not None:
            (x, y, weight, _), stage = test
        elif valid := self.validation_rows():
            (x, y, weight, _), stage = valid, "valid"
        else:
            return self._held_out(members).diagnose(most)._replace(stage="valid")
        rows = np.random.default_rng(0).permutation(np.flatnonzero(weight))[:most]
        plain = Encoding()  # the rows are encoded already
        encoded = tuple(Part(part.trained, plain) for part in ensemble.parts)
        found = dataclasses.replace(ensemble, parts=encoded).diagnose(
            x[rows], y[rows], weight[rows]
        )
        return found._replace(stage=stage)

    def _find(self, test: Pair | None = None, groups: Any = None, **options: Any) -> Findings:
        """What a report needs from the weights and the rows."""
        if test is None and self._findings:
            return self._findings.asking(options)
        teams = self.teams(_REPORTED_SETTINGS if self.seed_count == 1 else 1, True)
        network, diagnosis, given = self.trained[teams[0][0]].network, None, self._test_rows(test)
        held = self.record.held_out and self.source.train and not self.record.valid_rows
        if (test is not None or self.source.valid or held) and network.predicts_targets:
            outputs = math.prod(network.predictions.shape[1:])
            rows = max(1, min(_REPORTED_ROWS, _REPORTED_ELEMENTS // outputs))
            diagnosis = self._diagnose(given, [member for team in teams for member in team], rows)
        tested = given and self._tested(*given, _encode_groups(test, groups, given[0]))
        return Findings(options, tested, diagnosis, len(teams))


def _encode_groups(test: Any, groups: Any, rows: Batch) -> np.ndarray | None:
    checks.check_row_order(test[0], groups=groups)
    return scoring.encode_groups("groups", groups, len(rows.y))


def _notice_missing(table: pd.DataFrame) -> pd.DataFrame:
    if table.attrs["missing"]:
        checks.notice(MISSING_ROWS)
    return table
