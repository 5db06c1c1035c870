"""Programs are reused when, and only when, they compute the same thing."""

import importlib
import sys
import types

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

import jreg
from jreg import losses, models, optim
from tests import toys
from tests.toys import X

SCALE, BOX = 1.0, types.SimpleNamespace(scale=1.0)


def test_other_floats_seeds_data_and_stopping_compile_nothing(compilations):
    def sweep(settings, seeds, data, **options):
        members = jreg.population(settings, seeds=seeds, resample=jreg.Bootstrap())
        run = toys.fit(members, lambda h: toys.mlp(h), *data, **options)
        run.summary(test=toys.VALID), run.ensemble().predict(X), run.predict_held_out()

    sweep(toys.settings(lr=[0.01, 0.02]), 4, toys.blobs(77), patience=3)
    assert compilations
    compilations.clear()
    others = toys.settings(lr=[0.3, 1e38], dropout=[0.0], l2=[0.0])
    sweep(others, [9, 8, 7, 6], toys.blobs(77, seed=5), patience=1, epochs=40)
    assert not compilations


def test_the_step_is_traced_once_for_a_whole_sweep():
    chex.clear_trace_counter()
    penalty = chex.assert_max_traces(lambda context: 0.0, n=1)

    def recipe(h):
        model = models.MLP(hidden=(5,), outputs=3, dropout=h["dropout"])
        parts = {"loss": losses.cross_entropy, "optimizer": optim.sgd(h["lr"])}
        return jreg.Recipe(model=model, penalties=[penalty], **parts)

    run = toys.fit(jreg.population(toys.settings(lr=[0.1, 0.2], dropout=[0, 0.5]), seeds=3), recipe)
    assert run.members.train_loss.nunique() == 12


def read_global():
    return SCALE


class Scaled(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x) * read_global() * BOX.scale


@pytest.mark.parametrize("where", ["global", "attribute"])
def test_a_change_behind_the_recipe_affects_new_fits_and_not_old_runs(where, monkeypatch):
    before = toys.fit_one(model=Scaled())
    if where == "global":
        monkeypatch.setitem(globals(), "SCALE", 0.0)
    else:
        monkeypatch.setattr(BOX, "scale", 0.0)
    assert not toys.fit_one(model=Scaled()).predict_members(X).any()
    assert before.predict_members(X).all()


def test_a_reloaded_module_and_a_settings_module_are_seen(tmp_path, monkeypatch):
    source = """
import flax.linen as nn
import own_settings

class Own(nn.Module):
    @nn.compact
    def __call__(self, x):
        return 0 * nn.Dense(3)(x) + own_settings.SHIFT + {}
"""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own_settings.py").write_text("SHIFT = 1")
    (tmp_path / "own_model.py").write_text(source.format(10))
    module = importlib.import_module("own_model")

    def output():
        return toys.fit_one(model=module.Own()).predict_members(X)[0, 0, 0]

    assert output() == 11
    module.own_settings.SHIFT = 2
    assert output() == 12
    (tmp_path / "own_model.py").write_text(source.format(20))
    importlib.reload(module)
    assert output() == 22


def test_a_users_unchanged_module_is_not_compiled_again(compilations):
    toys.fit_one(model=toys.Normalized(0.1))
    toys.Normalized(0.1).init(jax.random.key(0), X, False)
    compilations.clear()
    toys.fit_one(model=toys.Normalized(0.1))
    assert not compilations
    toys.fit_one(model=toys.Normalized(0.2))
    assert compilations


def test_an_array_that_a_closure_holds_may_change_in_place():
    scale = np.ones(3, np.float32)

    def loss(outputs, targets):
        return losses.cross_entropy(outputs * scale, targets)

    assert toys.fit_one(loss=loss).members.train_loss[0] < 1
    scale[:] = 0
    assert toys.fit_one(loss=loss).members.train_loss[0] == pytest.approx(np.log(3))


def test_arithmetic_on_a_float_is_part_of_the_program():
    def loss_with(factor):
        def recipe(h):
            return toys.mlp(h | {"lr": h["lr"] * factor})

        return toys.fit(jreg.population([toys.SETTING]), recipe).members.train_loss[0]

    assert loss_with(5.0) < loss_with(0.0) - 0.1
