"""A config that is ready to be trained or checked."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from jreg import checks, fitting, grouping, resuming
from jreg.config import Config, with_batch_size
from jreg.data import sources
from jreg.data.encoding import Encoding
from jreg.diagnostics import Checkup, check
from jreg.results import edge_notes
from jreg.run import Run
from jreg.search import tuning
from jreg.training.casting import Options
from jreg.training.population import Population
from jreg.training.recipe import Recipe, RecipeFunction
from jreg.training.structure import build

_CHECKED_STEPS = 100


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: Config
    recipe: RecipeFunction
    members: Population  # for a search, those of the extremes of its space
    parts: sources.Parts
    encoding: Encoding
    derive: Callable[[dict[str, Any]], dict[str, Any]]  # from a config's setting to a whole one

    @property
    def summary_options(self) -> dict[str, Any]:
        """The arguments of `Run.summary`, for the printed table and the report."""
        options = self.config.report.model_dump(exclude_none=True)
        if isinstance(options.get("baseline"), dict):
            options["baseline"] = with_batch_size(options["baseline"])
        return {"test": self.parts.test, **options}

    def fit(self, out: Any = None, **options: Any) -> Run:
        """Train it. `options` are those of `fit` that a config lacks."""
        run = resuming.complete(self.work(**options), out, self.summary_options)
        for note in edge_notes(run.record):
            checks.notice(note)
        return run

    def work(self, **options: Any) -> resuming.Work:
        """Its population or its search, checked and ready."""
        config, members = self.config, self.members
        self._check_report()
        options |= with_batch_size(config.fit.model_dump())
        options |= {"valid": self.parts.valid, "encoding": self.encoding}
        options |= {"config": config.model_dump()}
        if config.search is None:
            return fitting.work(self.recipe, members, *self.parts.train, **options)
        options |= {"seeds": config.population.seeds, "resample": members.resample}
        options |= {"static": members.static, **config.search.options()}

        def derive(values: dict[str, Any]) -> dict[str, Any]:
            return self.derive(config.recipe | values)

        space = config.dimensions()
        return tuning.work(self.recipe, space, *self.parts.train, derive=derive, **options)

    def check(self, setting: int) -> Checkup:
        """`jreg.check` on one setting, with the training rows."""
        if not 0 <= setting < len(self.members.settings):
            last = len(self.members.settings) - 1
            raise ValueError(f"the settings are numbered from 0 to {last}, not {setting}")
        recipe, options, steps = self._built(setting)
        x, y = self.encoding.rows("training", self.parts.train)
        early = min(steps["total_steps"], _CHECKED_STEPS)
        return check(recipe, x, y, batch_size=options.batch_size, steps=early)

    def distinct_settings(self) -> list[int]:
        """One setting of each structure: the first of those with the most floats that aren't 0."""
        alike: dict[str, list[int]] = defaultdict(list)
        for index, setting in enumerate(self.members.settings):
            floats = self.members.floats(index)
            alike[repr([(k, k in floats or v) for k, v in setting.items()])].append(index)
        return [
            max(indices, key=lambda index: sum(map(bool, self.members.floats(index).values())))
            for indices in alike.values()
        ]

    def _built(self, setting: int) -> tuple[Recipe, Options, dict[str, int]]:
        h, given = (
            self.members.settings[setting],
            self.config.fit.model_dump(exclude={"snapshots", "keep"}),
        )
        options = Options(**with_batch_size(given)).overridden(h)
        steps = options.steps(len(self.parts.train[0]))
        return build(self.recipe, h | steps), options, steps

    def _check_report(self) -> None:
        """Find a fault in [report] before the training, not after."""
        settings, options = self.members.settings, self.summary_options
        grouping.groups(settings, keys := grouping.as_keys(options.get("by")))
        if "baseline" in options:
            if self.config.search and not keys:
                raise ValueError(
                    "a search's trials are not known in advance, so none is a baseline"
                )
            grouping.find(settings, keys, options["baseline"])
        if "metric" in options:
            names = (name for s in self.distinct_settings() for name in self._built(s)[0].scores)
            checks.choice("report.metric", options["metric"], dict.fromkeys(names))
