"""Any change to a recipe is another computation: for the cache, for `out=` and for `load`."""

import copy
import json
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optuna
import pytest
from jax.extend import core

import jreg
from jreg import jaxprs, losses, models, optim, parallel
from jreg.search import Bayesian, choice, log_uniform
from jreg.training import plan
from tests import toys
from tests.engine import mutable_recipe
from tests.engine.mutable_recipe import CHANGES, STATE, compute_result, recipe
from tests.toys import ROOT, VALID, X, Y, assert_close


@pytest.fixture(autouse=True)
def restore_state():
    yield
    mutable_recipe.reset_state()


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(list(names), marks=[pytest.mark.slow] * bool(index), id="-".join(names))
        for index, names in enumerate(
            np.array_split(np.random.default_rng(0).permutation(list(CHANGES)), 5)
        )
    ],
)
def test_any_one_change_gives_the_result_of_a_fresh_process(names, tmp_path):
    original = compute_result(out=tmp_path)
    for seed, name in enumerate(names):
        command = [sys.executable, "-m", mutable_recipe.__name__, name, str(seed)]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as fresh:
            CHANGES[name](np.random.default_rng(seed))
            actual = compute_result()
            with pytest.raises(FileExistsError, match="computed something else"):
                compute_result(out=tmp_path)
            expected = json.loads(fresh.stdout.read())
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5, err_msg=name)
        assert not np.allclose(actual, original, rtol=1e-3, atol=1e-5), name
        mutable_recipe.reset_state()
    assert compute_result(out=tmp_path) == original


def test_settings_that_capture_different_large_arrays_train_apart():
    anchors = {
        name: np.full((4, 300), value, np.float32) for name, value in {"a": 1, "b": -1}.items()
    }

    def anchored(h):
        other = {"kernel": anchors[h["anchor"]], "bias": np.zeros(300, np.float32)}
        parts = {"loss": losses.cross_entropy, "optimizer": optim.sgd(0.05)}
        return jreg.Recipe(
            model=nn.Dense(300), penalties=[jreg.penalties.tie_to(10.0, other)], **parts
        )

    run = toys.fit(jreg.population(jreg.grid(anchor=["a", "b"])), anchored, epochs=5)
    means = [run.variables(member)["params"]["kernel"].mean() for member in (0, 1)]
    assert means == pytest.approx([1, -1], abs=0.01)


def test_structures_that_trace_alike_train_as_one_group(monkeypatch):
    sizes, choose = [], plan.choose
    monkeypatch.setattr(plan, "choose", lambda *args: sizes.append(args[1]) or choose(*args))
    settings = [toys.SETTING | {"label": label, "lr": lr} for label, lr in [("a", 0.1), ("b", 0.2)]]
    toys.fit(jreg.population(settings, seeds=2))
    assert set(sizes) == {4}


@pytest.mark.parametrize("name", ["model_array", "model_scalar_array", "scanned_array", "link"])
def test_a_run_keeps_its_predictions_when_the_recipe_changes(name):
    run = mutable_recipe.fit()
    ensemble, x = run.ensemble(), VALID[0]
    expected = mutable_recipe.fit().ensemble()
    predictions, scores = expected.predict(x), expected.score(*VALID)
    gradient = jax.grad(lambda x: expected(x)[:, 0].sum())(x)
    CHANGES[name](np.random.default_rng(0))
    jreg.clear_cache()
    for actual in (ensemble.predict(x), ensemble(x), jax.jit(ensemble)(x)):
        assert_close(np.asarray(actual), predictions)
    assert_close(jax.grad(lambda x: ensemble(x)[:, 0].sum())(x), gradient)
    assert ensemble.score(*VALID) == pytest.approx(scores)


def test_load_and_refit_refuse_a_changed_recipe(tmp_path):
    run = mutable_recipe.fit(out=tmp_path)
    STATE.learning_rate_key = "other"
    assert_close(jreg.load(tmp_path, recipe).predict_members(X), run.predict_members(X))
    with pytest.raises(ValueError, match="training step computes something else"):
        jreg.refit(run, X, Y)
    STATE.higher_is_better = False
    with pytest.warns(jreg.Notice, match="loss, metrics or training-mode dropout"):
        jreg.load(tmp_path, recipe)
    STATE.activation = nn.tanh
    with pytest.raises(ValueError, match="model or link computes something else"):
        jreg.load(tmp_path, recipe)
    assert len(jreg.load(tmp_path, recipe, check_recipe=False)) == len(run)


def test_a_run_opens_after_an_upgrade_and_under_other_numeric_settings(tmp_path, monkeypatch):
    toys.fit(jreg.population([toys.SETTING]), out=tmp_path, report=False)
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        jreg.load(tmp_path, toys.mlp)
    versions = jreg.storage.versions() | {"jax": "99"}
    monkeypatch.setattr(jreg.storage, "versions", lambda: versions)

    def traced_otherwise(h):
        return jreg.Recipe(**vars(toys.mlp(h)) | {"link": lambda z: jnp.exp(nn.log_softmax(z))})

    with pytest.warns(jreg.Notice, match="could not be compared.*traced with jax"):
        jreg.load(tmp_path, traced_otherwise)


def test_shards_of_an_accelerator_merge_on_a_cpu(tmp_path, monkeypatch):
    def convolutional(h):
        model = models.CNN(channels=(2,), outputs=3)
        return jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optim.adam(0.01))

    arguments = (
        convolutional,
        jreg.population(seeds=2, resample=jreg.KFold(2)),
        X.reshape(-1, 2, 2),
        Y,
    )
    with monkeypatch.context() as patch:
        patch.setattr(parallel, "on_cpu", lambda: False)
        for index in (0, 1):
            jreg.fit_shard(*arguments, epochs=2, shard=(index, 2), out=tmp_path)
    monkeypatch.setattr(parallel, "on_cpu", lambda: True)
    monkeypatch.setattr(jreg.training.scheduler, "train", None)
    run = jreg.fit(*arguments, epochs=2, out=tmp_path, report=False)
    assert_close(jreg.load(tmp_path, convolutional).variables(3), run.variables(3), 0)


def test_the_digest_ignores_names_and_sees_constants_and_callbacks():
    def compute_digest(function):
        return jaxprs.hash_jaxpr(jax.make_jaxpr(function)(np.ones(400, np.float32)))

    table = np.arange(400, dtype=np.float32)

    def first(x):
        return jnp.searchsorted(table, nn.relu(x))

    assert compute_digest(jax.jit(first)) == compute_digest(jax.jit(lambda x: first(x)))
    before = compute_digest(lambda x: first(x))
    table[-1] += 1
    assert before.exact and compute_digest(lambda x: first(x)) != before
    assert not compute_digest(lambda x: jax.pure_callback(np.sin, x, x)).exact


def test_the_digest_is_the_same_before_and_after_a_jaxpr_is_used():
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.scan(lambda a, b: (a + b, a), 0.0, x))(X[0])
    before = jaxprs.hash_jaxpr(jaxpr)
    jax.jit(jax.vmap(core.jaxpr_as_fun(jaxpr)))(X)
    assert jaxprs.hash_jaxpr(jaxpr) == before


def test_a_callback_is_never_taken_from_the_cache(tmp_path):
    def fit_with(scale, **options):
        def transform(key, apply, batch):
            x = jax.pure_callback(lambda x: x * scale, batch.x, batch.x, vmap_method="sequential")
            return batch._replace(x=x)

        return toys.fit_one(transforms=[transform], options=options).members.train_loss[0]

    assert fit_with(1, out=tmp_path, report=False) < 1 < fit_with(0)
    with pytest.warns(jreg.Notice, match="could not be compared"):
        fit_with(0, out=tmp_path, report=False)


@pytest.mark.filterwarnings("ignore:The best")
class TestSearch:
    def tune(self, out, recipe=toys.mlp, space=(), **options):
        space = toys.SETTING | {"lr": log_uniform(1e-3, 1)} | dict(space)
        options = {"trials": 4, "epochs": 2, "valid": VALID, "report": False} | options
        return jreg.tune(recipe, space, X, Y, out=out, **options)

    def test_a_sampler_is_compared_by_its_state_and_is_not_advanced(self, tmp_path):
        def get_strategy(seed=0, **options):
            return Bayesian(sampler=optuna.samplers.TPESampler(seed=seed, **options))

        out, strategy = tmp_path / "a?b%20c", get_strategy()
        best = self.tune(out, strategy=strategy).best
        assert (out / "study.db").stat().st_size
        assert self.tune(out, strategy=strategy).best == best
        assert self.tune(out, strategy=get_strategy()).best == best
        for other in (get_strategy(1), get_strategy(n_startup_trials=2)):
            with pytest.raises(FileExistsError, match="another search"):
                self.tune(out, strategy=other)

    def test_a_change_to_any_trial_is_refused_and_loses_nothing(self, tmp_path):
        def scaled(factor):
            def get_recipe(h):
                is_inner = h["depth"] == 2 and h["width"] == 3  # which no extreme setting is
                return toys.mlp(
                    h | {"lr": h["lr"] * (factor if is_inner else 1) * h["depth"] / h["width"]}
                )

            return get_recipe

        space = {"depth": choice([1, 2]), "width": choice([3, 4])}
        run = self.tune(tmp_path, scaled(1), space).run
        assert len(run.members.query("depth == 2 and width == 3"))
        saved = (tmp_path / "weights.safetensors").read_bytes()
        for changed in (scaled(2), lambda h: scaled(1)(h | {"l2": 0.5})):
            with pytest.raises(FileExistsError, match="computed something else"):
                self.tune(tmp_path, changed, space)
        assert (tmp_path / "weights.safetensors").read_bytes() == saved


def test_a_run_comes_back_from_a_worker_process():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        future = pool.submit(mutable_recipe.fit)
        expected = mutable_recipe.fit()
        run = future.result()
    assert_close(run.ensemble().predict(X), expected.ensemble().predict(X), 1e-3)
    assert_close(copy.deepcopy(run).predict_members(X), run.predict_members(X), 0)
    content = pickle.dumps(run)
    STATE.activation = nn.tanh
    with pytest.raises(ValueError, match="unpickled, but its recipe computes something else"):
        pickle.loads(content).predict_members(X)
