"""A run's tables. They need no weights, no data and no recipe."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jreg import checks, conclusions, grouping, metrics, statistics, tables
from jreg.record import Record
from jreg.statistics import RowSamples, Scores, Source, aggregation, effects, row_samples
from jreg.training.step import PENALTY_PREFIX

SEEDS_AND_ROWS = "seeds_and_rows"
INTERVALS = SEEDS_AND_ROWS, "seeds"
_NOTEBOOK_ROWS = 10
_MAX_CONTRAST_WEIGHTS, _MAX_DESCRIBED_FACTORS = 20_000_000, 4
_STATISTICS = "p_value", "verdict"  # columns that tables and plots look for by name


class Tested(NamedTuple):
    """Scores on rows that were given after the training."""

    stage: str  # "test"; or "valid_rows" or "train_rows", if the run had met those rows
    singles: pd.DataFrame  # a row per member, and a column per score
    ensembles: pd.DataFrame  # a row per setting
    samples: RowSamples | None = None  # for each member, if there are several seeds
    ensemble_samples: RowSamples | None = None  # for each setting


class _Selection(NamedTuple):
    """The members with their scores and their `group`, and which scores rank and are compared."""

    members: pd.DataFrame
    sources: dict[str, Source]
    firsts: np.ndarray  # each group's first setting
    ranked: str
    ranking_sign: int
    shown: str
    sign: int


class Results:
    """What is known of a trained population. Members are numbered as the rows of `members`."""

    def __init__(self, record: Record) -> None:
        self.record = record

    def __len__(self) -> int:
        return len(self.record.population)

    def __repr__(self) -> str:
        settings = len(self.record.population.settings)
        return f"<{type(self).__name__} of {len(self)} members in {settings} settings>"

    def _repr_html_(self) -> str:
        summary = self.summarize()
        caption = f"{self!r}"[1:-1] + f". {self.conclude()} {tables.caption(summary)}"
        if len(summary) > _NOTEBOOK_ROWS:
            caption += f" These are the best {_NOTEBOOK_ROWS}."
        caption = " ".join([caption, *edge_notes(self.record)])
        return tables.html(summary.head(_NOTEBOOK_ROWS), caption=caption)

    @property
    def ranked_by(self) -> str:
        """The column of `members` that ranks the settings."""
        return self.record.ranked_by

    @property
    def members(self) -> pd.DataFrame:
        """A row per member: its hyperparameters, how it ended, and its best epoch's scores."""
        return join_settings(self._settings(self._scores["setting"]), self._scores)[0]

    @property
    def history(self) -> pd.DataFrame:
        """A row per member and epoch. `train_loss` is the mean over that epoch's batches."""
        epochs = self.record.epochs
        member = np.repeat(np.arange(len(self)), epochs)
        epoch = np.arange(len(member)) - (np.cumsum(epochs) - epochs)[member] + 1
        scores = dict(zip(self.record.scores, self.record.history.T.astype(float), strict=True))
        return pd.DataFrame({"member": member, "epoch": epoch, **scores})

    def curves(self, score: str, by: str = "setting") -> dict[Any, pd.DataFrame]:
        """For each value of a column of `members`, a `score` of the history as [member, epoch].

        It is NaN after a member has ended.
        """
        checks.choice("score", score, self.record.scores)
        members = self.members
        checks.choice("by", by, list(members))
        table = self.history.pivot(index="member", columns="epoch", values=score)
        return dict(list(table.groupby(members[by], sort=False, dropna=False)))

    @functools.cached_property
    def ranking(self) -> tuple[int, ...]:
        """The settings' numbers, best first by `ranked_by`."""
        several = len(self.record.population.settings) > 1
        return tuple(self.summarize(intervals="seeds")["setting"]) if several else (0,)

    @functools.cached_property
    def varied(self) -> list[str]:
        """The hyperparameters that tell the settings apart."""
        return grouping.varied(self.record.population.settings)

    @functools.cached_property
    def seed_count(self) -> int:
        return len({member.seed for member in self.record.population})

    @property
    def valid_samples(self) -> RowSamples | None:
        """What intervals need of the validation rows, if that is known."""
        return self.record.valid_samples

    def summarize(
        self,
        tested: Tested | None = None,
        metric: str | None = None,
        baseline: Any = None,
        by: str | Sequence[str] | None = None,
        intervals: str = SEEDS_AND_ROWS,
        margin: float | None = None,
    ) -> pd.DataFrame:
        """`Run.summary`, from test scores that have been computed."""
        keys = grouping.as_keys(by)
        selection = self._select(tested, metric, keys, intervals, margin)
        members, sources, firsts, ranked, ranking_sign, shown, sign = selection
        table = statistics.summarize(members, list(sources), "group", sources)
        values = statistics.collect_scores(members, shown, "group", Source())[1].values
        table[f"{shown}_iqm"] = aggregation.compute_interquartile_mean(values)
        if tested and not keys:
            table = table.assign(**_describe_ensembles(tested, selection))
        if baseline is not None:
            chosen = grouping.find(self.record.population.settings, keys, baseline)
            arguments = shown, sign, chosen, "group", sources[shown], margin
            table = table.join(statistics.differences(members, *arguments))
        penalties = self._penalties.groupby(members["group"]).mean()
        table = table.loc[penalties.sort_values(kind="stable").index]
        table = statistics.rank(table, ranked, ranking_sign)
        labels = self._settings(firsts[table.index])
        table = table.reset_index(drop=True) if keys else table.reset_index(names="setting")
        summary, names = join_settings(labels[keys] if keys else labels, table, _STATISTICS)
        summary.attrs = self._describe(selection, 0 if baseline is None else len(table) - 1, margin)
        summary.attrs |= {"labels": [names[key] for key in keys or self.varied], "columns": names}
        return summary

    def compute_effects(
        self,
        tested: Tested | None = None,
        metric: str | None = None,
        baseline: Any = None,
        intervals: str = SEEDS_AND_ROWS,
        margin: float | None = None,
        orders: Sequence[int] = (1, 2),
    ) -> pd.DataFrame:
        """`Run.effects`. The main effects hold together at 95%, and so do the interactions."""
        settings = self.record.population.settings
        if not (factors := effects.find_factors(settings, self.varied)):
            raise ValueError(
                "effects needs a grid, whose settings are every combination of their values once: "
                "use summary(by=..., baseline=...)"
            )
        if (count := effects.count_contrasts(settings, factors, orders)) * len(
            settings
        ) > _MAX_CONTRAST_WEIGHTS:
            raise ValueError(f"this grid has {count:,} effects, too many: use summary(by=...)")
        selection = self._select(tested, metric, [], intervals, margin)
        members, shown, source = (
            selection.members,
            selection.shown,
            selection.sources[selection.shown],
        )
        reference = 0 if baseline is None else grouping.find(settings, [], baseline)
        scores = statistics.collect_scores(members, shown, "group", source, strict=True)[1]
        rates, parts = (members["status"] == "diverged").groupby(members["group"]).mean(), []
        for contrasts in filter(
            None, (effects.build_contrasts(settings, factors, reference, o) for o in orders)
        ):
            weights = np.array([contrast.weights for contrast in contrasts])
            arguments = selection.sign, (weights @ rates).round(9), margin, source.is_missing
            labels = pd.DataFrame(
                [contrast.label for contrast in contrasts],
                columns=["key", "value", "reference"],
                dtype=object,
            )
            parts.append(
                labels.join(
                    statistics.compare_scores(f"{shown}_diff", scores.combine(weights), *arguments)
                )
            )
        table = pd.concat(parts, ignore_index=True)
        table.attrs = self._describe(selection, len(parts[0]), margin)
        table.attrs |= {"labels": ["key", "value", "reference"], "ranked_by": None}
        return table

    def conclude(
        self, tested: Tested | None = None, baseline: Any = None, by: Any = None, **options: Any
    ) -> str:
        """`Run.conclusion`: of a grid's main effects, or else against the first setting."""
        settings, keys = self.record.population.settings, grouping.as_keys(by)
        is_open = baseline is None and self.seed_count > 1
        factors = is_open and not keys and effects.find_factors(settings, self.varied)
        if (
            factors
            and len(factors) <= _MAX_DESCRIBED_FACTORS
            and "diverged" not in self.record.status
        ):
            weight_count = effects.count_contrasts(settings, factors, [1]) * len(settings)
            if weight_count <= _MAX_CONTRAST_WEIGHTS:
                main_effects = self.compute_effects(tested, orders=[1], **options)
                return conclusions.describe_effects(main_effects)
        if is_open:
            first = int(self._scores["setting"][(self.record.status != "diverged").argmax()])
            baseline = {key: settings[first].get(key) for key in keys} or first
        return conclusions.describe_summary(
            self.summarize(tested, baseline=baseline, by=by, **options)
        )

    def collect_scores(
        self, tested: Tested | None, metric: str | None, keys: Sequence[str], intervals: str
    ) -> tuple[list[dict[str, Any]], str, int, Scores]:
        """Each group's values of `keys`; and the compared score's name, sign and `Scores`."""
        members, sources, firsts, _, _, shown, sign = self._select(tested, metric, keys, intervals)
        if sources[shown].is_missing:
            raise ValueError(tables.MISSING_ROWS)
        labels = [
            {k: self.record.population.settings[first].get(k) for k in keys} for first in firsts
        ]
        scores = statistics.collect_scores(members, shown, "group", sources[shown], strict=True)[1]
        return labels, shown, sign, scores

    def get_source(self, score: str, intervals: str = SEEDS_AND_ROWS) -> Source:
        """What is known of the rows of a column of `members` or `history`."""
        stage, _, name = score.partition("_")
        if stage != "valid" or score not in self._scores:
            return Source()
        return self._make_source(lambda: self.valid_samples, name, self._scores[score], intervals)

    def _make_source(
        self, get_samples: Any, name: str, values: pd.Series, intervals: str
    ) -> Source:
        bounds = row_samples.infer_bounds(
            values.to_numpy(), 1 if self.record.signs.get(name) == -1 else np.inf
        )
        if intervals != SEEDS_AND_ROWS or self.seed_count == 1 or values.isna().all():
            return Source(bounds=bounds)
        samples = get_samples()
        return Source(samples, name, bounds, samples is None or name not in samples)

    def _select(
        self,
        tested: Tested | None,
        metric: str | None,
        keys: Sequence[str],
        intervals: str,
        margin: float | None = None,
    ) -> _Selection:
        checks.choice("intervals", intervals, INTERVALS)
        if margin is not None:
            checks.positive("margin", margin)
        members = self._scores
        scores = [name for name in members if name.startswith(("train_", "valid_"))]
        added = {f"{tested.stage}_{name}": name for name in tested.singles} if tested else {}
        ranked, shown, ranking_sign = self._roles(
            metric, [*scores, *added], tested and tested.stage
        )
        group_of, firsts = grouping.groups(self.record.population.settings, keys)
        sources = {score: self.get_source(score, intervals) for score in scores}
        sources["train_loss"] = Source(
            bounds=row_samples.infer_bounds(members["train_loss"].to_numpy(), np.inf)
        )
        if tested:
            members = members.join(tested.singles.add_prefix(f"{tested.stage}_"))
            for score, name in added.items():
                sources[score] = self._make_source(
                    lambda: tested.samples, name, members[score], intervals
                )
        members = members.assign(group=group_of[members["setting"]])
        sign = self._sign(added.get(shown, shown))
        return _Selection(members, sources, firsts, ranked, ranking_sign, shown, sign)

    def _describe(
        self, selection: _Selection, comparisons: int, margin: float | None
    ) -> dict[str, Any]:
        """The `attrs` of a table, from which its caption is made."""
        samples, rows = selection.sources[selection.shown].samples, ""
        if samples:
            row_count, unit_count, *_ = samples.design
            rows = f"{row_count:,} rows" + f" in {unit_count:,} groups" * (unit_count < row_count)
        return {
            "ranked_by": selection.ranked,
            "shown": selection.shown,
            "seeds": self.seed_count,
            "comparisons": comparisons,
            "rows": rows,
            "missing": [score for score, source in selection.sources.items() if source.is_missing],
            "margin": margin,
        }

    @functools.cached_property
    def _scores(self) -> pd.DataFrame:
        """`members`, without the hyperparameters."""
        record = self.record
        table = pd.DataFrame(record.population.members)
        table["status"], table["best_epoch"] = record.status, record.best_epoch
        scores = self._best_records[:, : len(record.reported)].astype(float)
        table[record.reported] = np.where(record.best_epoch[:, None], scores, np.nan)
        return table.assign(**record.notes)

    @property
    def _best_records(self) -> np.ndarray:
        """Each member's row of the history at its best epoch."""
        record = self.record
        return record.history[np.cumsum(record.epochs) - record.epochs + record.best_epoch - 1]

    @property
    def _penalties(self) -> pd.Series:
        """Each member's penalties at its best epoch, which rank settings whose losses tie."""
        names = self.record.scores if self.ranked_by.endswith("_loss") else ()
        columns = [index for index, name in enumerate(names) if name.startswith(PENALTY_PREFIX)]
        return pd.Series(np.nansum(self._best_records[:, columns], 1))

    def _settings(self, indices: Any) -> pd.DataFrame:
        settings = pd.DataFrame(self.record.population.settings)
        return settings.iloc[indices].reset_index(drop=True)

    def _roles(self, metric: str | None, scores: list[str], test: Any) -> tuple[str, str, int]:
        """The score that ranks, the one that is shown and compared, and the first one's sign."""
        stage, _, name = self.ranked_by.partition("_")
        seen = test or stage
        if metric is None:
            # A loss ranks, but readers want the accuracy.
            named = [s.removeprefix(f"{seen}_") for s in scores if s.startswith(f"{seen}_")]
            shown = name if name != "loss" else next((n for n in named if n != "loss"), name)
            return self.ranked_by, f"{seen}_{shown}", self.record.sign
        shown = metric if metric in scores else f"{seen}_{metric}"
        if shown not in scores:
            raise ValueError(f"metric must be one of {', '.join(scores)}, not {metric!r}")
        ranked = shown.replace(test, "valid", 1) if shown.startswith(f"{test}_") else shown
        if ranked not in scores or self._scores[ranked].isna().all():  # test rows never rank
            return self.ranked_by, shown, self.record.sign
        return ranked, shown, self._sign(ranked)

    def _sign(self, score: str) -> int:
        """The sign that makes lower better."""
        name = score.removeprefix("valid_").removeprefix("train_")
        return self.record.signs.get(name) or (-1 if metrics.higher_is_better(name, None) else 1)


def join_settings(
    settings: pd.DataFrame, table: pd.DataFrame, reserved: Sequence[str] = ()
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Hyperparameters beside a table, and their columns: with `h_` before a name that is taken."""
    names: dict[str, str] = {}
    for key in settings:
        name = key
        while name in (*table, *reserved, *names.values()) or (name != key and name in settings):
            name = f"h_{name}"
        names[key] = name
    return pd.concat([settings.rename(columns=names), table], axis=1), names


def _describe_ensembles(tested: Tested, selection: _Selection) -> dict[str, Any]:
    """The columns of each setting's ensemble's scores, with their intervals."""
    columns: dict[str, Any] = {}
    settings = np.arange(len(selection.firsts))
    for name, values in tested.ensembles.reindex(settings).items():
        score, scores = f"{tested.stage}_{name}", Scores(values.to_numpy(float)[:, None])
        source, samples = selection.sources[score], tested.ensemble_samples
        if source.samples and samples:
            deviations, design = samples.get_deviations(name, settings)
            scores = Scores(scores.values, deviations[:, None], design, samples.get_bounds(name))
        else:
            scores = dataclasses.replace(scores, bounds=source.bounds)
        members = statistics.collect_scores(selection.members, score, "group", source)[1].estimate()
        estimate = statistics.estimate_ensembles(scores, members)
        columns |= statistics.describe_estimate(f"ensemble_{score}", estimate, source.is_missing)
    return columns


def edge_notes(record: Record) -> list[str]:
    """A sentence for each of a search's best values that lies at the edge of its range."""
    if record.search is None:
        return []
    method = record.population.settings[0].get("method")  # as `compare` sets it
    named = method and "method" not in record.search["space"]
    start = f'For the method "{method}", the' if named else "The"
    return [
        f"{start} best {name} is at the {edge} edge of its range, so a wider one may do better."
        for name, edge in record.search["edges"].items()
    ]
