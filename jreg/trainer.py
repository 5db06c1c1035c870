"""From users' arguments to a run: checking them, enrolling members, and gathering the results.

`fit` enrols one population and trains it to the end. A search enrols more as it goes.
"""

import dataclasses
import functools
import heapq
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jreg import admission, checks, provenance, scoring, standard
from jreg.data.encoding import Encoding
from jreg.record import Record
from jreg.run import Run
from jreg.source import Source
from jreg.training import casting, dataset, ranking
from jreg.training.casting import Options
from jreg.training.dataset import Schema
from jreg.training.epoch import Data
from jreg.training.network import Network
from jreg.training.population import Population
from jreg.training.prediction import Trained
from jreg.training.recipe import Recipe, RecipeFunction
from jreg.training.resampling import Splits
from jreg.training.session import Entry, Session
from jreg.training.structure import build

Progress = Callable[[int, int], Any]


class Trainer:
    """Takes the arguments of `fit`, which documents them. `usual` is that of `Session`.

    Attributes:
        population: all that has been enrolled.
        ranked_by, sign: the score that ranks the settings, and the sign that makes lower better.
        groups: a number for each row that validates, if the rows are not independent.
        planned: the epochs that all members will train for at most, if more are to be enrolled.
    """

    def __init__(
        self,
        recipe: RecipeFunction,
        x: Any,
        y: Any,
        *,
        epochs: int,
        batch_size: int | None = 128,
        valid: tuple[Any, ...] | None = None,
        valid_groups: Any = None,
        patience: int | None = None,
        min_delta: float = 0.0,
        min_epochs: int = 0,
        monitor: str = "loss",
        sample_weight: Any = None,
        extras: Any = None,
        init: Any = None,
        snapshots: int = 0,
        keep: int | None = None,
        encoding: Encoding | None = None,
        config: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        usual: int | None = None,
    ) -> None:
        if not callable(recipe):
            raise ValueError("recipe must be a function that takes h and returns a jreg.Recipe")
        checks.count("snapshots", snapshots, least=0)
        if keep is not None:
            checks.count("keep", keep)
        self.keep, self.built_in = keep, recipe is standard.recipe
        self.recipe, self._init, self.snapshots = recipe, init, snapshots
        self.config, self._progress = json.loads(json.dumps(config)), progress
        self.options = Options(epochs, batch_size, patience, min_delta, monitor, min_epochs)
        columns = (
            {f"extras[{name!r}]": own for name, own in extras.items()}
            if isinstance(extras, Mapping)
            else {"extras": extras}
        )
        checks.check_row_order(x, y=y, sample_weight=sample_weight, **columns)
        self._indexed_x = x if hasattr(x, "iloc") else None
        self.encoding = encoding = (encoding or Encoding()).named(x, y)
        train = dataset.training_rows(
            encoding.inputs(x), encoding.targets(y), sample_weight, extras
        )
        self._schema = Schema.of(train)
        rows = None if valid is None else encoding.encode_batch(self._schema, "valid", valid)
        if valid_groups is not None and valid is None:
            raise ValueError("valid_groups labels the rows of valid: for folds, use KFold(groups=)")
        checks.check_row_order(valid and valid[0], valid_groups=valid_groups)
        self.groups = scoring.encode_groups(
            "valid_groups", valid_groups, len(rows.y) if rows else 0
        )
        self.session = Session(Data(train, rows), usual)
        given = {"sample_weight": sample_weight, "extras": extras, "init": init}
        self._given = tuple(name for name, value in given.items() if value is not None)
        self.population = Population((), (), None, ())
        self.ranked_by, self.sign, self.planned = "", 1, 0
        self._networks: dict[str, Network] = {}
        self._best: list[tuple[float, int]] = []
        if keep:
            self.session.on_end = self._rank

    def enrol(self, members: Population) -> range:
        """Check and trace more members, which have the seeds and resampling of the first ones."""
        data = self.session.data
        pairs = [(member.seed, member.fold) for member in members]
        if not self.population:
            groups = getattr(members.resample, "groups", None)
            checks.check_row_order(self._indexed_x, groups=groups)
            self.splits = Splits(members.resample, set(pairs), data.train.y, data.train.weight)
            if data.valid is None:
                self.groups = scoring.encode_groups("groups", groups, len(data.train.y))
        splits, validated = self.splits, data.valid is not None or members.resample is not None
        sizes = [splits.sizes[pair] for pair in pairs]
        admission.check_validation(members, self.options, validated)
        known = set(self._networks.values())
        casts = casting.cast(
            self.recipe, members, sizes, self.options, self._schema, self._networks
        )
        if self.snapshots > (fewest := min(cast.options.epochs for cast in casts)):
            raise ValueError(f"{self.snapshots} snapshots need as many epochs, not {fewest}")
        new = [cast for cast in casts if cast.network not in known]
        admission.check_casts(new, data, self.encoding.x_scale)
        initial = admission.initial_variables(self._init, casts) or [None] * len(casts)
        parts = range(1, self.snapshots + 1)
        entries = [
            Entry(
                cast,
                pair[0],
                size,
                functools.partial(splits.training, *pair),
                None if data.valid else splits.held_out.get(pair),
                variables,
                cast.steps * cast.options.epochs,
                # Rounding down ends a part before a cyclic rate jumps back up, not after.
                marks=tuple(cast.options.epochs * part // len(parts) for part in parts),
            )
            for cast, pair, size, variables in zip(casts, pairs, sizes, initial, strict=True)
        ]
        numbers = self.session.add(entries)
        epochs = {self.session.epochs[m]: self.session.entries[m].cast.network for m in numbers}
        new_epochs = {epoch: network for epoch, network in epochs.items() if network not in known}
        admission.check_epochs(new_epochs, data.train, self._init is not None)
        self.population = self.population.extended(members)
        if not validated:
            self.ranked_by = "train_loss"
        elif not self.ranked_by:
            self.rank_by(ranking.build_distinct_recipes(casts))
        return numbers

    def rank_by(self, recipes: Iterable[Recipe]) -> None:
        """Choose the score that ranks these recipes."""
        name, self.sign = ranking.choose_score(recipes, self.options.monitor, self._schema)
        self.ranked_by = f"valid_{name}"

    def recipes(self, settings: Iterable[Mapping[str, Any]]) -> list[Recipe]:
        """The recipes of some settings, with plain numbers, so that each checks its arguments."""
        rows, options = len(self.session.data.train.x), self.options
        return [build(self.recipe, {**h, **options.overridden(h).steps(rows)}) for h in settings]

    def origin(self, name: str, pair: Any) -> str | None:
        """Check some further rows, and say if they are the "train" or "valid" ones."""
        return self._source.origin(*self.encoding.encode_batch(self._schema, name, pair)[:2])

    def train(self, shares: Mapping[int, float]) -> None:
        """Take members through these shares of their epochs."""
        entries, progress = self.session.entries, self._progress
        until = {
            m: max(1, round(share * entries[m].cast.options.epochs)) for m, share in shares.items()
        }
        self.session.train(
            until, progress and (lambda done, of: progress(done, max(of, self.planned)))
        )

    def score(self, member: int) -> float:
        """A member's score at its best epoch, signed so that lower is better: infinite if none."""
        result, columns = self.session.results[member], self.session.columns(member)
        if result.status == "diverged":
            return np.inf
        score = self.sign * result.records[result.best_epoch - 1, columns.index(self.ranked_by)]
        return np.inf if np.isnan(score) else float(score)

    def adopt(self, saved: Run) -> Run:
        """A run that this same call has saved, with the rows that it was trained on."""
        record = dataclasses.replace(saved.record, valid_rows=self._valid_rows, given=self._given)
        return dataclasses.replace(saved, record=record, source=self._source, _findings=None)

    def run(self) -> Run:
        """Gather the results."""
        session, valid = self.session, self.session.data.valid
        if self._progress:  # pruned members have spared the rest of their epochs
            self._progress(*[max(session.progress()[1], self.planned)] * 2)
        results = [session.results[member] for member in range(len(session.entries))]
        record = Record(
            population=self.population,
            resample=repr(self.population.resample),
            options=self.options,
            snapshots=self.snapshots,
            given=self._given,
            schema=self._schema,
            encoding=self.encoding,
            built_in=self.built_in,
            config=self.config,
            rows=None,
            valid_rows=self._valid_rows,
            valid_weights=valid and dataset.digest_weights(valid.weight),
            call=None,
            keep=self.keep,
            notes={"kept": np.array([r.variables is not None for r in results])}
            if self.keep
            else {},
            ranked_by=self.ranked_by,
            sign=self.sign,
            signs={k: v for network in self._networks.values() for k, v in network.signs.items()},
            sizes=np.array([entry.size for entry in session.entries]),
            held_out=self.splits.held_out,
            **outcome(session),
        )
        trained = [
            Trained.of(entry.cast, session.results[member].variables)
            for member, entry in enumerate(session.entries)
        ]
        return Run(
            record,
            trained,
            self._source,
            {m: r.snapshots for m, r in enumerate(results) if r.snapshots},
        )

    @property
    def _initial(self) -> list[Any] | None:
        return None if self._init is None else [entry.initial for entry in self.session.entries]

    @property
    def _source(self) -> Source:
        dropped = {m: r.samples for m, r in self.session.results.items() if r.samples}
        return Source(self.recipe, *self.session.data, self._initial, self.groups, dropped)

    @property
    def _valid_rows(self) -> str | None:
        valid = self.session.data.valid
        return None if valid is None else dataset.digest((valid.x, valid.y))

    def _rank(self, member: int) -> None:
        """Keep the weights of the best members that have ended, and of no others."""
        if self.keep and self.session.results[member].variables is not None:
            heapq.heappush(self._best, (-self.score(member), -member))
            if len(self._best) > self.keep:
                worst = -heapq.heappop(self._best)[1]
                self.session.forget(worst, self._compute_samples(worst))

    def _compute_samples(self, member: int) -> scoring.MemberSamples | None:
        """What intervals will need of a member's validation rows, while it has its weights."""
        entry, result = self.session.entries[member], self.session.results[member]
        if result.status == "diverged" or not self.ranked_by.startswith("valid_"):
            return None
        held_out = None if entry.held_out is None else [entry.held_out]
        trained = [Trained.of(entry.cast, result.variables)]
        return self._scorer.score(trained, {0: [0]}, held_out)[0].samples.get_member(0)

    @functools.cached_property
    def _scorer(self) -> scoring.Scorer:
        return scoring.Scorer(self.session.data.valid or self.session.data.train, self.groups)


def outcome(session: Session) -> dict[str, Any]:
    """The fields of a record that say how each member's training went."""
    results = [session.results[member] for member in range(len(session.entries))]
    if all(result.status == "diverged" for result in results):
        raise FloatingPointError(
            "every member diverged, to NaN or infinity: lower the learning rate, scale the data, "
            "or check that the loss accepts these targets"
        )
    scores, history = session.history()
    return {
        **provenance.describe_traces(session),
        "scores": scores,
        "history": history,
        "status": np.array([result.status for result in results]),
        "epochs": np.array([len(result.records) for result in results]),
        "best_epoch": np.array([result.best_epoch for result in results]),
    }
