import base64
import dataclasses
import json
import os
import re
import shutil
import subprocess
from html import escape
from pathlib import Path
from xml.etree import ElementTree

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

import jreg
from jreg import losses, optim, plots, tables
from tests import toys
from tests.toys import VALID, assert_close

TEST = toys.blobs(200, seed=2)
NAME, TEXTS = "<b>x</b>", ["<b>x</b>", "_$a^{|&%\\$ <script>alert(1)</script> 猫"]
SEARCH = """
[data]
source = "iris"
[recipe]
hidden = [8]
[space]
lr = { log_uniform = [1e-5, 1e-3] }
dropout = { choice = [0, 0.1] }
[search]
trials = 9
strategy = "halving"
[population]
resample = "kfold"
folds = 2
[fit]
epochs = 6
"""


@pytest.fixture(scope="module")
def run():
    settings = [toys.SETTING | {NAME: text, "lr": lr} for text in TEXTS for lr in (0.1, 1e38)]
    return toys.fit(jreg.population(settings, seeds=3), epochs=20, valid=VALID, patience=2)


@pytest.fixture(scope="module")
def folder(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "run"
    run.save(folder, report={"test": TEST, "baseline": 0})
    return folder


def pictures(page):
    found = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    return ["|".join(ElementTree.fromstring(base64.b64decode(svg)).itertext()) for svg in found]


def test_the_page_has_every_part_and_needs_nothing_else(run, folder):
    page = (folder / "report.html").read_text("utf-8")
    drawn = "".join(pictures(page))
    for label in ("epoch", "test accuracy, difference", "members, k", "observed", "diverged", NAME):
        assert f"|{label}|" in drawn
    assert "_$a^{|&%\\$" in drawn
    assert f"{run.summary(TEST).test_accuracy[0]:.4f} ±" in page
    assert "patience = 2" in page
    assert not re.search(r'<script|<b>|<link|(src|href)="(?!data:)', page)


def test_it_is_made_again_without_the_recipe_or_the_rows(folder, command):
    command("report", folder, "--out", "again.html")
    assert Path("again.html").read_bytes() == (folder / "report.html").read_bytes()
    printed = command("report", folder, "--table", "markdown", "--by", "lr", "--baseline", "lr=0.1")
    assert re.search(r"\| 0.1 \| 0 \|.*\| baseline \|\n\| 1e\+38 \| 6 \|", printed)
    with pytest.raises(SystemExit, match=r"an \.html file"):
        command("report", folder, "--out", folder / "members.csv")


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_browser_shows_users_text_as_text(folder, tmp_path):
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    address = (folder / "report.html").as_uri()
    dom = subprocess.check_output(["chromium", *flags, "--dump-dom", address], timeout=90).decode()
    for tag, text in [("th", NAME), *(("td", text) for text in TEXTS)]:
        assert f"<{tag}>{escape(text, quote=False)}</{tag}>" in dom
    assert not re.search("<b>|<script>", dom)


def test_text_stays_text_in_markdown_latex_and_a_notebook(run):
    summary = run.summary()
    rendered = MarkdownIt("commonmark").enable("table").render(tables.markdown(summary))
    for html in (rendered, run._repr_html_()):
        assert all(f">{escape(text, quote=False)}</td>" in html for text in TEXTS)
        assert "<b>" not in html
    summary = run.summary(intervals="seeds")
    latex = tables.latex(summary, [NAME, "valid_loss"])
    best = summary.iloc[0]
    assert rf"{best.valid_loss:.4f} $\pm$ {best.valid_loss_high - best.valid_loss:.4f} \\" in latex
    assert r"\_\$a\textasciicircum{}\{\textbar{}\&\%\textbackslash{}\$ \textless{}script" in latex


def test_close_values_stay_apart_in_a_table():
    assert tables.values([0.12341, 0.12349, 1024.0]) == ["0.1234", "0.1235", "1024"]


def test_plots_draw_the_runs_numbers_on_the_axes_that_they_are_given(run):
    curves, ranks, sizes = Figure().subplots(3)
    assert plots.learning_curves(run, ax=curves, top=1) is curves
    best = list(run.ensemble().members)
    wide = run.history.pivot(index="epoch", columns="member", values="valid_loss")[best]
    assert_close(curves.lines[0].get_ydata(), wide.dropna(how="all").ffill().mean(axis=1).values)
    assert curves.lines[1].get_xdata().tolist() == run.members.best_epoch[best].tolist()
    summary = run.summary(TEST).head(2)
    bars = plots.ranking(summary, ax=ranks).collections[0].get_segments()
    assert_close(
        np.array(bars)[:, :, 0], summary[["test_accuracy_low", "test_accuracy_high"]].values
    )
    found = run.diagnose(TEST)
    line = plots.ensemble_curve(found, ax=sizes, score="accuracy").lines[0]
    assert line.get_ydata().tolist() == found.curve.accuracy.tolist()


def test_the_page_stays_small_at_2000_members(run, tmp_path):
    """Its size depends on the tables alone, so those of a small run are blown up."""
    rng = np.random.default_rng(0)
    settings = [dict(zip("abcdef", row, strict=True)) for row in rng.random((2000, 6))]
    counts = dict.fromkeys(("sizes", "epochs", "best_epoch"), np.full(2000, 300))
    record = dataclasses.replace(
        run.record,
        population=jreg.population(settings),
        status=np.full(2000, "finished"),
        history=rng.random((600_000, len(run.record.scores)), np.float32),
        **counts,
    )
    findings = jreg.report.Findings({}, diagnosis=run.diagnose())
    file = jreg.report.write_page(jreg.results.Results(record), findings, tmp_path / "big.html")
    assert file.stat().st_size < 2e6


@pytest.mark.parametrize(
    ("parts", "y", "curve", "calibration"),
    [
        ({"loss": losses.hinge}, toys.Y, True, False),
        ({"loss": losses.squared}, toys.X[:, :3], True, True),
        ({"loss": lambda z, t: abs(z - t[:, None]).sum(1)}, toys.X[:, 0], False, False),
    ],
    ids=["scores", "amounts", "several outputs for one amount"],
)
def test_a_report_draws_what_has_a_meaning(parts, y, curve, calibration, tmp_path):
    def recipe(h):
        return jreg.Recipe(model=nn.Dense(3), optimizer=optim.sgd(0.1), **parts)

    toys.fit(jreg.population(seeds=2), recipe, y=y, valid=(toys.X + 1, y), out=tmp_path)
    drawn = "".join(pictures((tmp_path / "report.html").read_text("utf-8")))
    assert ("|members, k|" in drawn, "|observed|" in drawn) == (curve, calibration)


def test_a_search_runs_from_a_config(command):
    Path("search.toml").write_text(SEARCH)
    printed = command("run", "search.toml", "--out", "out")
    assert "Trials: 9. Members in each: 2." in printed
    assert "Note: The best lr is at the high edge" in printed
    assert "The best lr is at the high edge" in Path("out/report.html").read_text("utf-8")
    found = jreg.search.Search(jreg.load("out"))
    assert found.trials.epochs_run.value_counts().to_dict() == {2: 6, 6: 3}
    assert found.best["hidden"] == (8,)
    assert json.loads(Path("out/report.json").read_text())["tested"][0] == "test"
    command("predict", "out", "iris", "--top", "2", "--vote", "--out", "votes.csv")
    assert set(pd.read_csv("votes.csv").p_0.round(5)) <= {0, 0.25, 0.5, 0.75, 1}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("space.lr=[1, 2]", "space.lr must look like"),
        ("space.lr={log_uniform=[0, 1]}", "space.lr: a range on a log scale"),
        ("space.dropout={uniform=[0, 2]}", "space.dropout: should be less than 1"),
        ("space.lrr={uniform=[0, 1]}", "space.lrr: did you mean lr"),
        ("space.decay={uniform=[0, 1]}", "space.decay has no effect"),
        ("search.batch=4", "search.batch has no effect"),
        ("search.trails=4", "search.trails: did you mean trials"),
        ("sweep.l2=[0, 1]", r"a search has no \[sweep\]"),
        ("report.metric=acc", "report.metric must be one of loss, accuracy"),
        ("report.by=rate", "by names 'rate'"),
        ("report.baseline={dropout=0}", "none is a baseline"),
    ],
)
def test_a_bad_search_config_is_refused_before_training(command, override, message):
    Path("search.toml").write_text(SEARCH)
    with pytest.raises(SystemExit, match=message):
        command("run", "search.toml", "--set", override, "--out", "out")
    assert not Path("out").exists()


def test_the_page_and_the_terminal_lead_with_the_answer(run, folder, command):
    answer = run.conclusion(TEST, baseline=0)
    page = (folder / "report.html").read_text("utf-8")
    assert page.index(escape(answer, quote=False)[:40]) < page.index("<table")
    assert command("report", folder, "--out", "again.html").endswith(f"{answer}\n")
    latex = command("report", folder, "--table", "latex", "--margin", "0.05")
    assert r"95\% interval over 3 seeds and 200 rows" in latex and "0.05 is equivalent" in latex
    assert "3 seeds alone" in command("report", folder, "--table", "latex", "--intervals", "seeds")


@pytest.mark.parametrize("name", ["p", "p-value", "p_value", "verdict", "pairs", "valid_accuracy"])
def test_no_hyperparameter_collides_with_a_column(name, tmp_path):
    def recipe(h):
        return toys.mlp(toys.SETTING | {"lr": h[name]})

    run = toys.fit(jreg.population([{name: 0.25}, {name: 1e-4}], seeds=3), recipe, valid=VALID)
    summary = run.summary(baseline={name: 1e-4})
    cells = tables.formatted(summary)
    assert all(table.columns.is_unique for table in (run.members, summary, cells))
    assert cells.iloc[:, 0].tolist() == ["0.25", "0.0001"]
    assert summary.verdict.tolist() == ["better", "baseline"]
    assert "0.0001 lowers the validation accuracy" in run.report(tmp_path / "a.html").read_text(
        "utf-8"
    )


def test_bands_stay_inside_their_axes():
    members = jreg.population(toys.settings(lr=[0.2, 3.0]), seeds=2)
    x, y = VALID[0][:12] + 3 * np.eye(3, 4)[VALID[1][:12]], VALID[1][:12]
    run, ax = toys.fit(members, epochs=15, valid=(x, y)), Figure().subplots()
    plots.learning_curves(run, ax)
    heights = np.concatenate([band.get_paths()[0].vertices[:, 1] for band in ax.collections])
    assert ax.get_yscale() == "log"
    assert ax.get_ylim()[0] <= heights.min() and heights.max() <= ax.get_ylim()[1]
