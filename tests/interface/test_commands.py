import io
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jreg
from jreg import config
from tests import toys

X, Y = toys.blobs(300)
CONFIG = """
[data]
source = "data.npz"
[recipe]
hidden = [8]
lr = 0.03
[sweep]
dropout = [0, 0.2]
[population]
seeds = 2
[fit]
epochs = 10
"""
RUN = ("run", "project/config.toml", "--out", "out")


@pytest.fixture(autouse=True)
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "config.toml").write_text(CONFIG)
    np.savez(folder / "data.npz", x=X, y=Y + 1)
    np.save(tmp_path / "new.npy", toys.VALID[0])
    return folder


def overrides(*values):
    return [part for value in values for part in ("--set", value)]


def predicted(command, *options):
    return pd.read_csv(io.StringIO(command("predict", "out", "new.npy", *options)))


def test_run_prints_the_ranking_and_predict_gives_the_users_labels(command):
    printed = command(*RUN)
    estimate = r"\d\.\d+ (± \d\.\d+|\[\d\.\d+, \d\.\d+\])"
    assert re.search(rf"\n *1 +0(\.2)? +{estimate}", printed)
    assert re.search(rf"test accuracy: {estimate} for the ensemble of 2, {estimate}", printed)
    assert re.match(r"Dropout .* the test accuracy", printed.splitlines()[-1])
    command("predict", "out", "new.npy", "--out", "answers/new.csv")
    table = pd.read_csv("answers/new.csv")
    assert list(table) == ["prediction", "p_1", "p_2", "p_3"]
    assert (table.prediction == toys.VALID[1] + 1).mean() > 0.8
    toys.assert_close(table.values[:, 1:], jreg.load("out").ensemble().predict(toys.VALID[0]))


def test_regression_predicts_in_the_targets_units(command, project):
    np.savez(project / "data.npz", x=X * 1e4, y=5000 + 300 * X[:, 0])
    np.save("new.npy", toys.VALID[0] * 1e4)
    command(*RUN, *overrides("fit.epochs=60", "population.resample=none"))
    errors = predicted(command).prediction - (5000 + 300 * toys.VALID[0][:, 0])
    assert errors.abs().mean() < 30


def test_the_built_in_recipe_sweeps_structure_over_folds(command, project):
    np.savez(project / "data.npz", x=X.reshape(-1, 2, 2), y=np.array(["a", "b", "=c"])[Y])
    chosen = ["sweep.model=['mlp','cnn']", "recipe.channels=[4]", "recipe.dropout=0.1"]
    chosen += ["recipe.optimizer=nesterov", "recipe.schedule=step", "recipe.max_norm=1"]
    command(*RUN, *overrides(*chosen, "population.resample=kfold", "population.folds=2"))
    run = jreg.load("out")
    assert run.members.model.tolist() == ["mlp"] * 4 + ["cnn"] * 4
    assert np.linalg.norm(run.variables(0)["params"]["Dense_0"]["kernel"], axis=0).max() < 1.001
    assert set(predicted(command).prediction) == {"a", "b", "'=c"}


def test_a_users_recipe_trains_and_is_asked_for_again(command, monkeypatch):
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    Path("mine.py").write_text(
        "import jreg, optax, flax.linen as nn\n"
        "def recipe(h):\n"
        "    return jreg.Recipe(model=nn.Dense(h['outputs']), loss=jreg.losses.hinge,\n"
        "                       optimizer=optax.sgd(h['lr']))\n"
    )
    command(*RUN, "--recipe", "mine:recipe")
    with pytest.raises(SystemExit, match="--recipe module:function"):
        predicted(command)
    assert list(predicted(command, "--recipe", "mine:recipe"))[1] == "score_1"


def test_nothing_is_overwritten(command):
    first = command(*RUN)
    assert command(*RUN) in first
    weights = Path("out/weights.safetensors").read_bytes()
    with pytest.raises(SystemExit, match="out holds another run"):
        command(*RUN, "--set", "fit.epochs=11")
    for target in ("out/weights.safetensors", "new.npy"):
        with pytest.raises(SystemExit, match="choose another file"):
            predicted(command, "--out", target)
    assert Path("out/weights.safetensors").read_bytes() == weights
    command(*RUN[:2]), command(*RUN[:2])
    with pytest.raises(SystemExit, match="every member diverged"):
        command(*RUN[:2], "--set", "recipe.lr=1e38")
    assert sorted(path.name for path in Path("runs").iterdir()) == ["config-1", "config-2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (overrides("fit.epoch=3"), "unknown config key fit.epoch: did you mean epochs?"),
        (overrides("recipe.droput=0.1"), "unknown config key recipe.droput: did you mean dropout?"),
        (overrides("fitt.epochs=3"), "unknown config key fitt: did you mean fit?"),
        (overrides("fit.epochs='3'"), "fit.epochs: should be a valid integer, not '3'"),
        (overrides("fit.epochs="), "the config needs fit.epochs"),
        (overrides("sweep.dropout=[0.5, 1]"), "sweep.dropout: should be less than 1"),
        (overrides("sweep.dropout=0.5"), "sweep.dropout: should be a valid list"),
        (overrides("recipe.momentum=0.5"), "recipe.momentum has no effect"),
        (overrides("population.folds=3"), "population.folds has no effect"),
        (overrides("epochs=3"), "an override looks like table.key=value"),
        (overrides("data.source=data.npz"), "data.npz is no file or folder"),
        (
            overrides("population.resample=none", "data.valid_fraction=0", "fit.patience=2"),
            "patience needs rows to validate on",
        ),
        (["--recipe", "nowhere:recipe"], "cannot import the recipe nowhere:recipe"),
    ],
)
def test_a_bad_config_is_one_line(command, arguments, message, compilations):
    with pytest.raises(SystemExit, match=re.escape(message)) as ending:
        command(*RUN, *arguments)
    assert "\n" not in ending.value.code
    assert not compilations
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.where(np.arange(300)[:, None] == 250, np.nan, X), "y": Y}, "NaN in row 250"),
        ({"x": X, "y": np.where(np.arange(300) == 250, np.nan, Y)}, "NaN in row 250"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, "test x has rows of shape"),
        ({"x": X, "y": Y[1:]}, "length 299, but the inputs have 300 rows"),
        ({"x": X[:0], "y": Y[:0]}, "is empty"),
        ({"features": X, "y": Y}, "needs arrays x_train and y_train, but has features"),
        ({"x": X, "y": np.arange(300) * 7}, "may be classes or amounts"),
    ],
)
def test_bad_data_is_one_line(command, project, arrays, message, compilations):
    np.savez(project / "data.npz", **arrays)
    with pytest.raises(SystemExit, match=message):
        command(*RUN)
    assert not compilations


def test_a_config_saved_on_windows_reads_the_same(project):
    (project / "windows.toml").write_text(CONFIG, "utf-8-sig", newline="\r\n")
    assert config.read(project / "windows.toml") == config.read(project / "config.toml")


def test_the_examples_are_valid_and_keep_users_edits(command):
    command("examples")
    mnist = config.read(Path("configs/mnist.toml"))
    assert len([mnist.standard(setting) for setting in mnist.settings()]) == 6
    Path("configs/digits.toml").write_text("mine")
    assert "Kept" in command("examples")
    assert Path("configs/digits.toml").read_text() == "mine"
