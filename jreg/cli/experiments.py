"""The commands on a config: `run`, `status`, `merge`, `check` and `examples`."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import jax
lazy import pandas as pd

import jreg
from jreg.cli.options import (
    ConfigPath,
    Out,
    Overrides,
    RecipeName,
    named_recipe,
    output_folder,
)
lazy from jreg import checkpoints, estimating, report, resuming, storage, tables
lazy from jreg.cli import display
lazy from jreg.config import Config, read
lazy from jreg.diagnostics import Checkup
lazy from jreg.experiment import Experiment
lazy from jreg.preparation import prepare
lazy from jreg.run import Run

_MOST_ROWS = 30


def run(
    config: ConfigPath,
    out: Out = None,
    overrides: Overrides = None,
    recipe: RecipeName = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Estimate the time and memory, and save nothing.")
    ] = False,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Train one of N independent parts, for jreg merge."),
    ] = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Train with other hosts, by jax.distributed.")
    ] = False,
) -> None:
    """Train a config's population or search, save it with a report, and rank the settings.

    With the same --out, it goes on from where it was interrupted, or adds seeds and settings.
    """
    if dry_run + bool(shard) + distributed > 1:
        raise ValueError("choose one of --dry-run, --shard and --distributed")
    if (shard or distributed) and not out:
        raise ValueError("the processes need a folder to share: give --out")
    part = shard and _part(shard)
    if distributed:
        _join_hosts()
    experiment = _experiment(config, overrides, recipe)
    if dry_run:
        _estimate(experiment)
    elif part and out:
        _train_shard(experiment, out, *part)
    else:
        with output_folder(out, config.stem) as folder:
            _train(experiment, folder)


def status(folder: Annotated[Path, typer.Argument(help="A run, finished or not.")]) -> None:
    """Say how many members have ended, and which shards are running, done or interrupted."""
    print(jreg.status(folder))


def merge(
    folder: Annotated[Path, typer.Argument(help="The --out of the shards.")],
    recipe: RecipeName = None,
) -> None:
    """Make one run of the shards in a folder, once all are done."""
    _train(_of_shards(folder, named_recipe(recipe)), folder)


def check(
    config: ConfigPath,
    setting: Annotated[
        int | None, typer.Option(help="The setting's number. Default: one of each structure.")
    ] = None,
    overrides: Overrides = None,
    recipe: RecipeName = None,
) -> None:
    """Check a config's gradients, starting loss, capacity and scales."""
    experiment, faults = _experiment(config, overrides, recipe), []
    for index in experiment.distinct_settings() if setting is None else [setting]:
        checkup = experiment.check(index)
        _checkup(experiment, index, checkup)
        faults += [finding.topic for finding in checkup.findings if finding.status == "fault"]
    if faults:
        raise ValueError(f"the check found faults in: {', '.join(dict.fromkeys(faults))}")


def examples(
    folder: Annotated[Path, typer.Argument(help="Where to put them.")] = Path("configs"),
) -> None:
    """Write the example configs to a folder. Files that are there already are kept."""
    package = Path(jreg.__file__).parent
    # A wheel has them inside the package, and a checkout beside it.
    shipped = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    folder.mkdir(parents=True, exist_ok=True)
    for example in sorted(shipped.glob("[!.]*")):
        target = folder / example.name
        if target.exists():
            print(f"Kept {target}")
        else:
            target.write_bytes(example.read_bytes())
            print(f"Wrote {target}")


def _experiment(config: Path, overrides: list[str] | None, recipe: str | None) -> Any:
    return prepare(read(config, overrides or ()), named_recipe(recipe, config.parent))


def _train(experiment: Experiment, folder: Path) -> None:
    if jax.process_index():  # the first host speaks for all
        experiment.fit(folder)
        return
    with display.notices(sys.stdout):
        try:
            with display.progress(_overview(experiment)) as progress:
                trained = experiment.fit(folder, progress=progress)
        except KeyboardInterrupt:
            if (folder / storage.CHECKPOINT).exists():
                print(f"Interrupted. To go on, run it again with --out {folder}", file=sys.stderr)
            raise
        _ranking(trained, report.saved_summary(folder), experiment.config.varied)
    print(f"The run is in {folder}, with its report.html\n")
    display.console().print(report.saved_conclusion(folder))


def _part(shard: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", shard)):
        raise ValueError(f"--shard looks like 3/8, not {shard!r}")
    return int(match[1]), int(match[2])


def _train_shard(experiment: Experiment, folder: Path, index: int, count: int) -> None:
    print(_overview(experiment), flush=True)
    with display.notices(sys.stdout):
        found = resuming.shard(experiment.work(), folder, index, count)
    print(found)
    if found.mergeable and not found.whole:
        print(f"Next: jreg merge {folder}")


def _of_shards(folder: Path, recipe: Any) -> Experiment:
    """The experiment that the shards in a folder have trained."""
    if not (found := checkpoints.status(folder)).mergeable:
        raise ValueError(f"{folder} is not ready to merge. {' '.join(str(found).splitlines())}")
    plan = folder / storage.CHECKPOINT / storage.PLAN
    about = storage.read_manifest(folder) if found.whole else storage.read_json(plan)
    if not isinstance(about["config"], dict) or not about["config"].keys() >= {"data", "fit"}:
        raise ValueError(f"{folder} was trained from Python: call jreg.fit with it to merge")
    if not (about["built_in"] or recipe):
        raise ValueError(f"{folder} was trained with a recipe of your own: give --recipe again")
    return prepare(Config.restored(about["config"]), recipe)


def _join_hosts() -> None:
    """Slurm, MPI, Kubernetes or Cloud TPU says who the others are."""
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise ValueError(f"--distributed found no cluster to join: {error}") from None


def _estimate(experiment: Experiment) -> None:
    print(_data(experiment), flush=True)
    print(estimating.of(experiment.work()))


def _overview(experiment: Experiment) -> str:
    members = experiment.members
    size = f"Members: {len(members):,}. Settings: {len(members.settings):,}."
    if search := experiment.config.search:
        each = len(members) // len(members.settings)
        size = f"Trials: {search.trials:,}. Members in each: {each}."
    return f"{size} {_data(experiment)}"


def _data(experiment: Experiment) -> str:
    names = "training", "validation", "test"
    rows = [f"{len(p[0]):,} {name}" for name, p in zip(names, experiment.parts, strict=True) if p]
    classes, task = experiment.encoding.classes, str(experiment.config.data.task)
    return (
        f"Rows: {', '.join(rows)}. {f'Classes: {len(classes)}' if classes else task.capitalize()}."
    )


def _ranking(run: Run, summary: pd.DataFrame, varied: list[str]) -> None:
    """Print the settings, best first, and what the best one's ensemble gains over one member."""
    if "setting" in summary:  # leave out what the recipe derived from the config's keys
        summary.attrs["labels"] = [summary.attrs["columns"].get(key, key) for key in varied]
    cells = tables.formatted(summary.head(_MOST_ROWS)).rename(
        columns=lambda title: title.replace(", ", ",\n")
    )
    cells.insert(0, "#", range(1, len(cells) + 1), allow_duplicates=True)
    console, shown = display.console(), summary.attrs["shown"]
    print()
    display.table(cells)
    print()
    if len(summary) > _MOST_ROWS:
        console.print(f"The other {len(summary) - _MOST_ROWS:,} settings are in members.csv.")
    console.print(tables.caption(summary))
    if run.record.encoding.y_scale:
        console.print("Scores are in units of the target's standard deviation.")
    if f"ensemble_{shown}" in summary and summary["members"].max() > 1:
        # The setting that predicts, even if the table is ranked by another metric.
        best = summary.set_index("setting").loc[run.ranking[0]].to_dict()
        by = f" by {tables.title(run.ranked_by)}" * (run.ranked_by != summary.attrs["ranked_by"])
        console.print(
            f"Best setting{by}, {tables.title(shown)}: "
            f"{_format_score(best, f'ensemble_{shown}')} "
            f"for the ensemble of {best['members'] - best['diverged']:.0f}, "
            f"{_format_score(best, shown)} for one member."
        )


def _format_score(row: dict[str, Any], score: str) -> str:
    return tables.estimate(row[score], row[f"{score}_high"], low=row[f"{score}_low"])


def _checkup(experiment: Experiment, setting: int, result: Checkup) -> None:
    """Print what the checks found for one setting."""
    values = experiment.members.settings[setting]
    swept = [f"{n} = {tables.values([values[n]], n)[0]}" for n in experiment.config.varied]
    print(f"Setting {setting}{': ' * bool(swept)}{', '.join(swept)}\n\n{result}\n", flush=True)
