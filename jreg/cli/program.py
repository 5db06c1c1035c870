"""The program. Its commands import lazily, so that `--help` doesn't wait for JAX."""

import atexit
import gc
import os
import sys
import threading
import traceback
from pathlib import Path

import typer

import jreg
from jreg.cli import attacks, experiments, images, predictions, reports, studies, tabular
lazy from jreg.cli import caching

_INTERRUPTED = 130

app = typer.Typer(
    help="Train populations of regularised neural networks, and see what really helps.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    tabular.fit,
    tabular.evaluate,
    experiments.run,
    experiments.status,
    experiments.merge,
    reports.report,
    experiments.check,
    predictions.predict,
    attacks.attack,
    images.denoise,
    studies.reproduce,
    experiments.examples,
):
    app.command()(command)


@app.callback()
def _before(context: typer.Context) -> None:
    compiles = context.invoked_subcommand not in ("examples", "report", "status")
    if compiles and "--help" not in sys.argv:
        caching.keep_compilations()


def main() -> None:
    """Run a command, and report any failure on one line unless JREG_TRACEBACK is set."""
    # Importing and tracing make many objects and little garbage, and none matters at the end.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="jreg")
    except SystemExit as ending:
        if ending.code == _INTERRUPTED and threading.active_count() > 1:
            sys.stdout.flush()
            os._exit(_INTERRUPTED)  # or Python would wait for a long epoch to end
        raise
    except Exception as error:
        if os.environ.get("JREG_TRACEBACK"):
            raise
        sys.exit(f"jreg: error: {_one_line(error)}")


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    text = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
    line = " ".join(text.partition("\n")[0].split())
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    if raised_in.is_relative_to(Path(jreg.__file__).parent):
        return line
    return f"{type(error).__name__}: {line} (JREG_TRACEBACK=1 shows where)"
