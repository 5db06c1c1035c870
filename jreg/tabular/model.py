"""A table's trained ensemble: predicting, scoring, saving and loading."""

import dataclasses
import functools
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jreg import checks, loading, storage
from jreg.columns.schema import Schema
from jreg.columns.targets import Amount
from jreg.reading import tables
from jreg.reading.blocks import Block, Style, listed, quoted
from jreg.record import Record
from jreg.run import Run
from jreg.source import Source
from jreg.standard import table_recipe
from jreg.tabular import calibrating, rows, scores
from jreg.tabular.calibrating import Conformal, Pooled, Tempering
from jreg.tabular.scores import Forecast
from jreg.training import casting, prediction
from jreg.training.linen import Variables
from jreg.training.prediction import Trained
lazy from jreg.report import files, table_page

FORMAT = 1  # of table.json
_BLOCK_OUTPUTS = 2_000_000


@dataclasses.dataclass(repr=False, eq=False)
class Model:
    """What `fit` and `load` return. It holds none of the training rows, and it can be pickled.

    A method's `table` is as for `fit`, and its `style` has the options of `fit` for reading files.

    Attributes:
        schema: how each column is read.
        weights: of the members that hold out any one fold, in their order.
        keep, level: the defaults of `predict`.
        notes: what to know before trusting it.
        findings: what the report shows, if `fit` was asked for one.
    """

    schema: Schema
    record: Record
    variables: list[Variables]
    weights: list[float]
    calibrations: list[Tempering | Conformal]
    keep: list[str]
    level: float
    notes: list[str]
    findings: dict[str, Any] | None = None

    def __repr__(self) -> str:
        targets = quoted([target.name for target in self.schema.targets])
        return f"Model({targets} from {len(self.schema.features):,} columns)"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def run(self) -> Run:
        """The members, with their settings and history."""
        record = self.record
        sizes = record.sizes.tolist()
        casts = casting.cast(table_recipe, record.population, sizes, record.options, record.schema)
        return Run(
            record, list(map(Trained.of, casts, self.variables, strict=True)), Source(table_recipe)
        )

    @property
    def columns(self) -> pd.DataFrame:
        """How each column of the training table was read."""
        return self.schema.columns

    def predict(
        self, table: Any, *, level: float | None = None, keep: Any = None, **style: Any
    ) -> pd.DataFrame:
        """For each row: the `keep` columns, `prediction`, and `p_<class>` or `lower` and `upper`.

        With several targets, each name starts with the target's, as in `price_lower`.
        """
        found = pd.concat(self.stream(table, level=level, keep=keep, **style), ignore_index=True)
        return found.set_axis(table.index) if isinstance(table, pd.DataFrame) else found

    def stream(
        self, table: Any, *, level: float | None = None, keep: Any = None, **style: Any
    ) -> Iterator[pd.DataFrame]:
        """`predict`, a block of rows at a time, so that memory doesn't grow with a file."""
        keep = self.keep if keep is None else list(dict.fromkeys(map(str, listed(keep))))
        for block, forecasts in self.forecasts(table, level, keep, style):
            kept = zip(keep, (block.find([name])[0] for name in keep), strict=True)
            columns = [(name, block.frame[own].array) for name, own in kept]
            for target, (values, lower, upper) in zip(self.schema.targets, forecasts, strict=True):
                if isinstance(target, Amount):
                    own = {"prediction": values, "lower": lower, "upper": upper}
                else:
                    own = {"prediction": np.array(target.labels, object)[values.argmax(1)]}
                    own |= {f"p_{n}": p for n, p in zip(target.labels, values.T, strict=True)}
                prefix = f"{target.name}_" * (len(forecasts) > 1)
                columns += [(prefix + name, column) for name, column in own.items()]
            if twice := [n for n, count in Counter(n for n, _ in columns).items() if count > 1]:
                raise ValueError(f"two columns of the predictions would be named {quoted(twice)}")
            yield pd.DataFrame(dict(columns))

    def evaluate(
        self, table: Any, *, level: float | None = None, weight: str | None = None, **style: Any
    ) -> pd.DataFrame:
        """A row of scores for each target, on the `rows` that have it."""
        names = [target.name for target in self.schema.targets]
        parts, total = defaultdict(list), 0
        for block, forecasts in self.forecasts(table, level, names + listed(weight), style):
            weights, total = rows.weights(block, block.find(listed(weight))), total + len(block)
            for name, forecast, y in zip(
                names, forecasts, self.schema.outputs(block).T, strict=True
            ):
                known = ~np.isnan(y) & (weights > 0)
                own = scores.condensed(forecast.take(known), y[known])
                parts[name].append(own | {"weight": weights[known]})
        found = {}
        for name, each in parts.items():
            joined = {key: np.concatenate([part[key] for part in each]) for key in each[0]}
            if not (count := len(joined["y"])):
                raise ValueError(f"no row has a value of {name!r} to score")
            if count < total:
                checks.notice(f"Rows with no {name!r} or no weight, left out: {total - count:,}.")
            found[name] = {"rows": count, **scores.scores(joined, joined["weight"])}
        return pd.DataFrame.from_dict(found, "index").rename_axis("target")

    def forecasts(
        self, table: Any, level: float | None, also: Sequence[str] = (), style: Any = ()
    ) -> Iterator[tuple[Block, list[Forecast]]]:
        """Blocks of a table that must `also` have some columns, each with a forecast per target."""
        level = calibrating.checked_level(self.level if level is None else level)
        given, unseen = Style(**dict(style)), Counter[str]()
        given = dataclasses.replace(given, missing=[*self.schema.missing, *given.missing])
        step = max(1, _BLOCK_OUTPUTS // sum(max(2, t.classes) for t in self.schema.targets))
        for whole in tables.blocks(table, [*self.schema.names, *also], given):
            for name in also:
                whole.find([name])
            if not len(whole):
                whole.find(self.schema.names)
                raise ValueError("the table has a header, but no rows")
            for start in range(0, len(whole), step):
                block = whole.take(slice(start, start + step))
                x, new = self.schema.inputs(block)
                unseen += new
                yield block, self.calibrated(self._pooled(x), level)
        if unseen:
            counts = ", ".join(f"{count:,} in {name!r}" for name, count in unseen.most_common(20))
            checks.notice(f"Unseen categories, each treated as a rare one: {counts}.")

    def calibrated(self, pooled: Pooled, level: float) -> list[Forecast]:
        """Each target's forecast, in its own units."""
        forecasts = []
        for at, (target, rule) in enumerate(
            zip(self.schema.targets, self.calibrations, strict=True)
        ):
            own = pooled.mean[:, at]
            if isinstance(rule, Tempering):
                forecasts.append(Forecast(rule(own)))
            elif isinstance(target, Amount):
                half = rule(own[:, 1], pooled.spread[:, at], level) if target.deviation else 0
                ends = (target.decode(own[:, 0] + shift) for shift in (0, -half, half))
                forecasts.append(Forecast(*ends))
        return forecasts

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write it to a new or empty folder, with its report if it has findings."""
        stored = {
            "format": FORMAT,
            "schema": self.schema.stored(),
            "calibrations": [dataclasses.asdict(rule) for rule in self.calibrations],
            **{name: getattr(self, name) for name in _PLAIN},
        }
        self.run.save(folder, report=False, files={storage.TABLE: json.dumps(stored).encode()})
        if self.findings:
            self.report(Path(folder, storage.REPORT))

    def report(self, file: str | os.PathLike[str]) -> Path:
        """Write the report, as one self-contained HTML page."""
        if not self.findings:
            raise ValueError("a report needs findings: pass report=True to fit")
        page = table_page.render(self.columns, self.notes, self.findings)
        return files.write_html(Path(file), page)

    def _pooled(self, x: np.ndarray) -> Pooled:
        teams: dict[int, list[Trained]] = defaultdict(list)
        for member, trained in zip(self.record.population, self.run.trained, strict=True):
            teams[member.fold].append(trained)
        places = np.flatnonzero(self.weights)
        chosen = [team[place] for team in teams.values() for place in places]
        outputs, weights = prediction.outputs(chosen, x, linked=True), np.take(self.weights, places)
        return calibrating.pool(((next(outputs) for _ in places), weights) for _ in teams)


_PLAIN = ("weights", "keep", "level", "notes", "findings")


def load(folder: str | os.PathLike[str]) -> Model:
    """The model that `Model.save` or `jreg fit` wrote. Nothing is unpickled or imported."""
    folder = Path(folder)
    storage.read_manifest(folder)
    if not storage.holds_table_model(folder):
        raise ValueError(f"{folder} is a run of a config or a recipe, not one that jreg fit wrote")
    path = storage.verified(folder, storage.TABLE)
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"it has format {stored['format']}, but this jreg reads {FORMAT}")
        schema = Schema.restored(stored["schema"])
        calibrations = list(map(calibrating.restored, stored["calibrations"]))
        plain = {name: stored[name] for name in _PLAIN}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / storage.TABLE} is damaged or too new: {error}") from None
    run = loading.load(folder)
    variables = [trained.variables for trained in run.trained]
    return Model(schema, run.record, variables, calibrations=calibrations, **plain)
