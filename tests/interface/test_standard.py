"""The built-in recipe's keys, from a config to a saved run's predictions."""

import io
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jreg
from jreg import config, preparation, standard
from jreg.standard.choices import CHOICES, SEARCHING
from tests import toys
from tests.toys import assert_close

X, Y = toys.blobs(300)
CONFIG = """
[data]
source = "data.npz"
[recipe]
hidden = [8]
lr = 0.03
[population]
seeds = 2
[fit]
epochs = 20
"""
NAMES = np.array(["ant", "bee", "cat"])


@pytest.fixture
def run_on(command):
    def run(y, *values, x=X):
        Path("config.toml").write_text(CONFIG)
        np.savez("data.npz", x=x, y=y)
        options = [part for value in values for part in ("--set", value)]
        command("run", "config.toml", "--out", "out", *options)
        return pd.read_csv(io.StringIO(command("predict", "out", "data.npz"))), jreg.load("out")

    return run


def test_every_regulariser_sweeps_in_one_program_and_changes_the_result():
    strengths = dict.fromkeys(
        [
            "l1",
            "l2",
            "elastic_net",
            "group_lasso",
            "activation_l1",
            "kl_sparsity",
            "tie_to_start",
            "weight_decay",
            "proximal_l1",
            "label_smoothing",
            "dropout",
            "input_dropout",
            "dropconnect",
            "warmup",
            "lr_floor",
        ],
        0.01,
    ) | {"l1_ratio": 0.1, "sparsity_target": 0.1, "max_norm": 0.5, "lr": 0.01}
    fixed = {"outputs": 3, "hidden": (8,), "schedule": "cosine", "dropout_kind": "gaussian"}
    changed = [{}, *({name: value + 0.5} for name, value in strengths.items())]
    changed[list(strengths).index("warmup") + 1] = {"warmup": 1.5}
    members = jreg.population([fixed | strengths | change for change in changed])
    outputs = toys.fit(members, standard.recipe).predict_members(toys.X)
    assert (abs(outputs[1:] - outputs[0]).max((1, 2)) > 1e-4).all()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"warmup": 2.0}, [0, 0.5, 1, 1, 1, 1]),
        ({"schedule": "cosine", "warmup": 2.0}, [0, 0.5, 1, 0.8536, 0.5, 0.1464]),
        ({"schedule": "cyclic", "cycle": 2.0, "lr_floor": 0.5}, [1, 0.75] * 3),
        ({"schedule": "triangular", "cycle": 4.0}, [0, 0.5, 1, 0.5, 0, 0.5]),
        ({"schedule": "plateau", "plateau_patience": 2.0}, [1, 1, 1, 0.5, 0.5, 0.25]),
    ],
)
def test_schedules_count_in_epochs(keys, expected):
    h = {"outputs": 3, "optimizer": "sgd", "lr": 1.0, "steps_per_epoch": 7, "total_steps": 42}
    optimizer = optax.with_extra_args_support(standard.recipe(h | keys).optimizer)

    def step(state, _):
        return optimizer.update(-1.0, state, 0.0, value=1.0)[::-1]

    assert_close(
        jax.lax.scan(step, optimizer.init(0.0), length=42)[1][::7], np.array(expected), 1e-4
    )


def test_every_choice_builds_and_every_key_that_it_brings_is_known():
    brought = {key for options in CHOICES.values() for keys in options.values() for key in keys}
    assert brought <= set(config.Standard.model_fields)
    h = {"outputs": 3, "steps_per_epoch": 1, "total_steps": 9}
    for name in CHOICES["optimizer"]:
        state = jax.eval_shape(standard.recipe(h | {"optimizer": name}).optimizer.init, 0.0)
        assert jreg.optim.line_search.searches(state) == (name in SEARCHING)


def test_a_users_tree_of_labels_with_lbfgs(run_on):
    tree = 'recipe.tree=[["cat", "ant"], "bee"]'
    lbfgs = "recipe.optimizer=lbfgs", "recipe.lr=", "recipe.batch_size=full"
    table, _ = run_on(NAMES[Y], "recipe.loss=hierarchical", tree, *lbfgs)
    assert list(table) == ["prediction", "p_ant", "p_bee", "p_cat"]
    assert (table.prediction == NAMES[Y]).mean() > 0.8


def test_binned_and_gaussian_regression_predict_in_the_targets_units(run_on):
    y = 1000 + 100 * X[:, 0].astype(float)
    table, run = run_on(y, 'sweep.loss=["binned", "gaussian"]', "fit.epochs=60")
    assert run.ranked_by == "valid_mse" and (table.prediction - y).std() < 30
    for setting in (0, 1):
        ensemble = run.ensemble(run.members.setting == setting)
        assert np.sqrt(np.mean((ensemble.predict(X)[:, 0] - y) ** 2)) < 40


def test_several_labels_per_row_and_a_recorded_update_ratio(run_on):
    table, run = run_on(X[:, :2] > 1, "data.task=multilabel", "recipe.record_update_ratio=true")
    assert list(table) == ["prediction_0", "prediction_1", "p_0", "p_1"]
    assert (table.values[:, :2] == (X[:, :2] > 1)).mean() > 0.9
    assert run.history["update_ratio/Dense_1"].between(1e-4, 1).all()


def test_soft_targets_in_a_batch_ensemble(run_on):
    soft = 0.7 * np.eye(3)[Y] + 0.1
    table, _ = run_on(soft, "recipe.loss=cross_entropy", "recipe.batch_ensemble=2")
    assert list(table) == ["prediction", "p_0", "p_1", "p_2"]
    assert (table.prediction == Y).mean() > 0.8


def test_a_users_own_logistic_loss_does_not_make_classes_attributes(tmp_path):
    (tmp_path / "config.toml").write_text(CONFIG)
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    read = config.read(tmp_path / "config.toml", ["recipe.loss=logistic"])
    assert preparation.prepare(read, toys.mlp).encoding.classes == [0, 1, 2]


def test_counts_and_bins_come_from_the_training_rows_alone(tmp_path):
    def prepared(y, y_test, *overrides):
        (tmp_path / "config.toml").write_text(CONFIG)
        np.savez(tmp_path / "data.npz", x=X[:8], y=y, x_test=X[:2], y_test=y_test)
        return preparation.prepare(
            config.read(tmp_path / "config.toml", overrides)
        ).members.settings[0]

    h = prepared([0] * 6 + [1] * 2, [1, 1], "recipe.class_weights=balanced")
    loss = standard.recipe(h | {"steps_per_epoch": 1, "total_steps": 1}).loss
    assert_close(loss(np.zeros((2, 2)), np.arange(2)), np.log(2) * np.array([2 / 3, 2]))
    h = prepared([0.5, 2.5] * 4, [1e6, -1e6], "recipe.loss=binned")
    assert (h["bin_edges"], h["bin_values"]) == ((0,), (-1, 1))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["recipe.optimizer=lbfgs", "recipe.lr="], "a line search needs the full batch"),
        (["recipe.optimizer=bfgs"], "recipe.lr has no effect"),
        (['sweep.optimizer=["adam", "bfgs"]', "recipe.weight_decay=0.1"], "undo the line search"),
        (["recipe.optimizer=newton", "recipe.lr=", "recipe.hidden=[200, 200]"], "dense Hessian"),
        (["recipe.loss=hinge", "sweep.label_smoothing=[0, 0.1]"], "sweep.label_smoothing has no"),
        (["recipe.l1_ratio=0.1"], "l1_ratio has no effect"),
        (["recipe.dropout=[0.1, 1.0]"], "recipe.dropout: should be less than 1"),
        (["recipe.dropout=1.0"], "recipe.dropout: should be less than 1"),
        (["recipe.dropout=[0.1, 0.2]"], "a rate per hidden layer"),
        (["recipe.group_lasso=-1"], "recipe.group_lasso: should be greater"),
        (["recipe.class_weights=[1, 2]"], "2 class weights for 3 classes"),
        (["recipe.warmup=20"], "leaves none to train"),
        (["recipe.loss=hierarchical", "recipe.tree=[0, 1]"], r"lacks the classes \[2\]"),
        (["recipe.loss=hierarchical", "recipe.tree=[0, [1, 5]]"], "5, which is not a class"),
        (["recipe.loss=logistic"], "from 0 to 1, but include 2"),
        (["recipe.dropconnect=0.1", "recipe.batch_ensemble=2"], "choose one"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(run_on, values, message):
    with pytest.raises(SystemExit, match=message):
        run_on(Y, *values)


def test_the_uniform_average_starts_at_a_share_of_the_steps():
    h = {"outputs": 3, "average": "uniform", "steps_per_epoch": 5, "total_steps": 20}
    shares = standard.recipe(h).average(np.array([0, 9, 10, 11, 19]))
    assert shares.tolist() == pytest.approx([1, 1, 1, 1 / 2, 1 / 10])
