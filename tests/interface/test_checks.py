"""`check_gradients`, `check` and `jreg check`, on sound recipes and on planted faults."""

import dataclasses
import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreg
from jreg import losses, models, optim, penalties
from tests import toys
from tests.toys import X, Y

SOUND = toys.mlp(toys.SETTING)


def half_gradient(value):
    return (value + jax.lax.stop_gradient(value)) / 2


def verdicts(recipe, x=X):
    return {name: part.verdict for name, part in jreg.check_gradients(recipe, x, Y).items()}


def statuses(checkup):
    return {finding.topic: finding.status for finding in checkup.findings}


def test_dropout_transforms_and_random_penalties_are_frozen():
    def jitter(key, apply, batch):
        noise = jax.random.normal(key, batch.x.shape)
        return batch._replace(x=batch.x + noise * apply(batch.x).mean())

    def random_direction(context):
        return (context.outputs * jax.random.normal(context.key, context.outputs.shape)).sum()

    parts = {"transforms": [jitter], "penalties": [random_direction, penalties.tie_to_start(0.1)]}
    found = verdicts(dataclasses.replace(SOUND, model=toys.Normalized(0.5), **parts))
    assert found == dict.fromkeys(["data loss", "random_direction", "tie_to_start"], "good")
    assert not jax.enable_x64.value


def test_our_convolution_has_the_right_gradient():
    model = models.CNN(channels=(2,), outputs=3, channel_dropout=0.3, dropout=0.2)
    images = np.random.default_rng(0).standard_normal((100, 4, 4))
    assert verdicts(dataclasses.replace(SOUND, model=model, penalties=[]), images) == {
        "data loss": "good"
    }


def test_layers_that_declare_narrower_floats_are_checked_in_float64_and_left_as_they_were():
    cell = nn.SimpleCell(2, dtype=jnp.float32)
    model = nn.Sequential([nn.RNN(cell), lambda h: h[:, -1], nn.Dense(3, dtype=jnp.bfloat16)])
    recipe = dataclasses.replace(SOUND, model=model, penalties=[])
    assert verdicts(recipe, X[..., None]) == {"data loss": "good"}
    assert (cell.dtype, cell.param_dtype) == (jnp.float32, jnp.float32)
    assert model.layers[2].dtype == jnp.bfloat16


def test_neither_a_large_penalty_nor_a_large_loss_hides_a_fault_in_the_other():
    recipe = dataclasses.replace(
        SOUND,
        loss=lambda outputs, y: half_gradient(losses.cross_entropy(outputs, y)),
        penalties=[penalties.l2(1e9), lambda context: half_gradient(penalties.l1(1e-12)(context))],
    )
    assert verdicts(recipe) == {"data loss": "wrong", "l2": "good", "penalty 1": "wrong"}


def test_given_variables_are_checked_as_they_are():
    zeros = {"params": {"kernel": np.zeros((4, 3), np.float32), "bias": np.zeros(3, np.float32)}}
    recipe = dataclasses.replace(SOUND, model=nn.Dense(3))
    reports = jreg.check_gradients(recipe, X, Y, variables=zeros)
    assert [report.verdict for report in reports.values()] == ["good", "unjudged"]


def test_a_checkup_measures_a_linear_model_as_numpy_does():
    start = np.float32([[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]]) / 10
    model = nn.Dense(3, use_bias=False, kernel_init=lambda *_: jnp.asarray(start))
    recipe = jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optim.sgd(1e-3))
    checkup = jreg.check(recipe, X, Y, batch_size=None, steps=1)
    exps = np.exp(X @ start)
    gradient = X.T @ (exps / exps.sum(1, keepdims=True) - np.eye(3)[Y]) / len(X)
    expected = np.sqrt(np.mean((X @ start) ** 2)), 1e-3 * np.linalg.norm(gradient) / 0.03**0.5
    assert checkup.layers.loc["kernel", ["rms", "update_ratio"]].tolist() == pytest.approx(
        expected, 1e-3
    )
    assert f"{toys.cross_entropy(X @ start, Y).mean():.3g}, and chance is 1.1" in repr(checkup)
    assert checkup.ok


def test_unscaled_inputs_a_bottleneck_a_tiny_rate_and_half_precision_are_warned_of():
    model = nn.Sequential([nn.Dense(1), lambda x: x.astype(jnp.bfloat16), nn.Dense(3)])
    recipe = jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optim.adam(1e-7))
    checkup = jreg.check(recipe, 1000 * X, np.roll(Y, 1))
    topics = "gradient", "starting loss", "overfit 16 rows", "activations", "update ratio"
    assert statuses(checkup) == dict.fromkeys(topics, "warning") and checkup.ok


CONFIG = """
[data]
source = "wine"
[recipe]
hidden = [16]
label_smoothing = 0.1
[sweep]
dropout = [0, 0.5]
l2 = [0, 0.01]
[fit]
epochs = 100
"""
FAULTY = """
import jax, jreg

def recipe(h):
    loss = lambda outputs, y: jax.lax.stop_gradient(jreg.losses.cross_entropy(outputs, y))
    model = jreg.models.MLP(hidden=(), outputs=h["outputs"])
    return jreg.Recipe(model=model, loss=loss, optimizer=jreg.optim.sgd(0.1))
"""


def test_the_command_checks_the_setting_with_most_switched_on(command):
    Path("config.toml").write_text(CONFIG)
    printed = command("check", "config.toml")
    assert printed.startswith("Setting 3: dropout = 0.5, l2 = 0.01")
    assert re.findall(r"^(ok|warning|fault) ", printed, re.MULTILINE) == ["ok"] * 7
    assert "the goal is 0.291" in printed  # the entropy of the smoothed labels
    assert re.search(r"Dense_0 +[\d.]+ +0% +\d\.\de-03\nhidden_0 ", printed)
    with pytest.raises(SystemExit, match="numbered from 0 to 3, not 4"):
        command("check", "config.toml", "--setting", 4)


def test_the_command_fails_on_a_wrong_gradient(command):
    Path("config.toml").write_text(CONFIG)
    Path("faulty.py").write_text(FAULTY)
    with pytest.raises(SystemExit, match="faults in: gradient of data loss"):
        command("check", "config.toml", "--recipe", "faulty:recipe")
