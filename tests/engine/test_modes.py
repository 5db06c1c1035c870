"""The method under study is applied: modes, swept keys, penalties in the history and warm-ups."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jreg
from jreg import losses, optim, penalties, schedules
from jreg.search import choice, log_uniform
from tests import toys
from tests.toys import VALID, X, Y, assert_close


def apply_layers(x, train):
    """Outputs that show the mode: dropout of ones makes the loss large only in training."""
    kept = nn.Dropout(0.5, deterministic=not train)(jnp.ones((len(x), 1)))
    return kept - 1 + 0 * nn.Dense(1)(x)


class Train(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return apply_layers(x, train)


class Training(nn.Module):
    @nn.compact
    def __call__(self, x, mask=None, training=True):
        return apply_layers(x, training)


class IsTraining(nn.Module):
    @nn.compact
    def __call__(self, x, *, is_training):
        return apply_layers(x, is_training)


class Deterministic(nn.Module):
    @nn.compact
    def __call__(self, x, deterministic=True):
        return apply_layers(x, not deterministic)


class Field(nn.Module):
    deterministic: bool = True

    @nn.compact
    def __call__(self, x):
        return apply_layers(x, not self.deterministic)


class Wrapper(nn.Module):
    inner: nn.Module

    def __call__(self, x, **kwargs):
        return self.inner(x, **kwargs)


class UnknownFlag(nn.Module):
    default: bool

    @nn.compact
    def __call__(self, x, is_fitting=None):
        return apply_layers(x, self.default)


MODELS = {
    "train": Train(),
    "training": Training(),
    "is_training": IsTraining(),
    "deterministic": Deterministic(),
    "field": Field(),
    "wrapper": Wrapper(Deterministic()),
    "sequential": nn.Sequential([jnp.tanh, Train()]),
    "stock layers": nn.Sequential(
        [nn.Dense(1), lambda x: 0 * x + 1, nn.Dropout(0.5), lambda x: x - 1]
    ),
    "remat": nn.remat(Train, static_argnums=(2,))(),
    "jit": nn.jit(Deterministic, static_argnames="deterministic")(),
}


def fit_zeros(model, **parts):
    options = {"valid": (VALID[0], np.zeros(50)), "epochs": 1}
    return toys.fit_one(X, np.zeros(100), options, model=model, loss=losses.absolute, **parts)


@pytest.mark.parametrize("name", MODELS)
def test_dropout_is_on_in_training_and_off_in_evaluation(name):
    run = fit_zeros(MODELS[name])
    assert run.members.train_loss[0] == pytest.approx(1) and run.members.valid_loss[0] == 0
    assert not np.asarray(run.ensemble()(X)).any()


class AlwaysBatchStatistics(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.BatchNorm(use_running_average=False)(x))


class ForgetsAttention(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        attention = nn.MultiHeadDotProductAttention(1, dropout_rate=0.1, deterministic=True)
        return attention(x[..., None]).mean(1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (UnknownFlag(False), "Dropout_0 never draws a dropout mask in training"),
        (UnknownFlag(True), "draws random numbers in evaluation, in Dropout_0"),
        (AlwaysBatchStatistics(), "BatchNorm_0 uses the batch's statistics in evaluation"),
        (ForgetsAttention(), "MultiHeadDotProductAttention_0 never draws"),
    ],
)
def test_a_wrong_mode_is_refused_before_compilation(model, message, compilations):
    with pytest.raises(ValueError, match=message):
        fit_zeros(model)
    assert not compilations


def test_an_intended_random_evaluation_is_allowed():
    assert fit_zeros(UnknownFlag(True), check_modes=False).members.valid_loss[0] == 1


def test_frozen_batch_normalisation_is_noticed():
    model = nn.Sequential([nn.BatchNorm(use_running_average=True), nn.Dense(1)])
    with pytest.warns(jreg.Notice, match="keeps its initial statistics"):
        fit_zeros(model)


@pytest.mark.parametrize(
    ("model", "status", "text"),
    [(Field(), "ok", "dropout in 1 of"), (UnknownFlag(False), "fault", "never draws")],
)
def test_check_reports_the_modes(model, status, text):
    recipe = jreg.Recipe(model=model, loss=losses.squared, optimizer=optim.sgd(0.1))
    finding = jreg.check(recipe, X, Y, steps=2).findings[0]
    assert finding[:2] == (status, "modes") and text in finding.text


@pytest.mark.parametrize("values", [[0.1, 0.2], ["a", "b"]], ids=["float", "string"])
def test_a_swept_key_that_is_never_read_is_noticed_once(values):
    with pytest.warns(jreg.Notice, match="never reads 'typo'") as notices:
        toys.fit(jreg.population(toys.settings(lr=[0.01, 0.02], typo=values)))
    assert len(notices) == 1


def test_a_searched_key_that_is_never_read_is_noticed():
    space = toys.SETTING | {"lr": log_uniform(1e-3, 1), "typo": choice(["a", "b"])}
    with pytest.warns(jreg.Notice) as notices:
        jreg.tune(toys.mlp, space, X, Y, trials=4, epochs=1, batch_size=32, valid=VALID)
    assert any("never reads 'typo'" in str(notice.message) for notice in notices)


def test_labels_and_keys_that_only_some_settings_read_are_not_noticed():
    def recipe(h):
        return toys.mlp(h | {"l2": h["l2"] if h["method"] == "decay" else 0.0})

    settings = [
        {"method": "decay", "l2": 0.1, "name": "a"},
        {"method": "none", "l2": 0.2, "name": "b"},
    ]
    with warnings.catch_warnings(action="error", category=jreg.Notice):
        toys.fit(jreg.population([toys.SETTING | own for own in settings]), recipe)


@pytest.mark.parametrize("valid", [None, (VALID[0], np.zeros(50))], ids=["train", "valid"])
def test_an_objective_that_is_all_penalty_is_noticed_and_ranked_by_it(valid):
    def residual(context):
        return jnp.square(context.outputs - context.batch.x[:, :1]).mean()

    def recipe(h):
        parts = {"loss": lambda outputs, y: 0 * outputs[:, 0], "optimizer": optim.adam(h["lr"])}
        return jreg.Recipe(model=nn.Dense(1), penalties=[residual], **parts)

    members = jreg.population(jreg.grid(lr=[1e-6, 0.1]))
    with pytest.warns(jreg.Notice, match="settings 0, 1 tie exactly"):
        run = toys.fit(members, recipe, y=np.zeros(100), epochs=20, valid=valid)
    assert run.summary().lr[0] == 0.1
    assert_close(run.ensemble().predict(X), X[:, :1], 0.1)


def test_the_history_has_each_penalty():
    run = toys.fit_one(
        optimizer=optim.sgd(0.0), penalties=[penalties.l2(0.5), lambda context: context.progress]
    )
    kernel = run.variables(0)["params"]["Dense_0"]["kernel"]
    assert run.history["penalty/l2"].tolist() == pytest.approx([0.25 * np.square(kernel).sum()] * 3)
    assert run.history["penalty/1"].tolist() == pytest.approx([1.5 / 12, 5.5 / 12, 9.5 / 12])


OUTSIDE = schedules.warmup(0.0, 5 * 4)


@pytest.mark.parametrize(
    ("get_rate", "options", "expected"),
    [
        (lambda h: 0.0 * h["warmup"], {}, [3, 3]),
        (lambda h: schedules.warmup(0.0, h["warmup"] * h["steps_per_epoch"]), {}, [5, 9]),
        (lambda h: lambda t: h["warmup"] * OUTSIDE(t), {}, [7, 7]),
        (lambda h: [schedules.warmup(0.0, 100), 0.0 * h["warmup"]][1], {}, [3, 3]),
        (lambda h: optax.linear_schedule(0.0, 0.0 * h["warmup"], 9), {"min_epochs": 6}, [8, 8]),
    ],
    ids=["none", "swept", "built outside", "built and unused", "min_epochs"],
)
@pytest.mark.filterwarnings("ignore::jreg.Notice")
def test_patience_counts_from_the_end_of_a_warmup(get_rate, options, expected):
    def recipe(h):
        return jreg.Recipe(
            model=nn.Dense(3), loss=losses.cross_entropy, optimizer=optax.sgd(get_rate(h))
        )

    members = jreg.population(jreg.grid(warmup=[2.5, 7.0]))
    run = toys.fit(members, recipe, epochs=20, patience=2, valid=VALID, **options)
    assert run.history.groupby("member").size().tolist() == expected


@pytest.mark.parametrize("min_epochs", [0, 4])
def test_the_plateau_rule_waits_for_min_epochs(min_epochs):
    def step_size(before, after):
        return {"step": (before["bias"] - after["bias"])[0]}

    run = toys.fit_one(
        options={"epochs": 7, "batch_size": None, "min_epochs": min_epochs},
        model=nn.Dense(1),
        loss=lambda outputs, y: outputs[:, 0] - jax.lax.stop_gradient(outputs[:, 0]),
        optimizer=optim.reduce_on_plateau(optim.sgd, 1.0, every=1, patience=1),
        probes=[step_size],
    )
    full = max(min_epochs, 1) + 1
    assert run.history.step.tolist() == pytest.approx(
        [1] * full + [0.5**k for k in range(1, 8 - full)]
    )


def test_validation_and_test_rows_take_weights(tmp_path):
    x, y = np.zeros((40, 1)), np.tile([1.0, 3.0], 20)
    weights = np.tile([1.0, 9.0], 20)  # whose optimum is 2.8, where the plain one is 2

    def recipe(h):
        return jreg.Recipe(model=nn.Dense(1), loss=losses.squared, optimizer=optim.sgd(0.05))

    valid = x[:10] + 1e-9, y[:10], weights[:10]
    options = {"epochs": 200, "patience": 5, "sample_weight": weights, "out": tmp_path}
    run = jreg.fit(recipe, jreg.population(), x, y, valid=valid, **options)
    assert run.ensemble().predict(x)[0, 0] == pytest.approx(2.8, abs=0.01)
    test = x[:3] - 1e-9, np.array([0.0, 2.0, 9.0]), np.array([1, 3, 0])
    repeated = np.repeat(test[0], test[2], 0), np.repeat(test[1], test[2])
    columns = ["test_loss", "ensemble_test_loss"]
    assert_close(run.summary(test)[columns].values, run.summary(repeated)[columns].values)
    assert run.ensemble().score(*test) == pytest.approx(run.ensemble().score(*repeated))
    assert run.score_members(*test).test_loss[0] == pytest.approx(
        run.summary(repeated).test_loss[0]
    )
    jreg.load(tmp_path, recipe, valid=valid)
    with pytest.raises(ValueError, match="weights that this run was validated with"):
        jreg.load(tmp_path, recipe, valid=valid[:2])
    with pytest.raises(FileExistsError, match="other validation rows"):
        jreg.fit(recipe, jreg.population(), x, y, valid=valid[:2], **options)
