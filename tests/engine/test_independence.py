"""A member's result depends neither on the others nor on how the work was split."""

import flax.linen as nn
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import jreg
from jreg import losses, models, optim, parallel
from jreg.training import plan, scheduler
from jreg.training.plan import Plan
from tests import toys
from tests.toys import assert_close

SETTINGS = toys.settings(lr=[0.003, 0.1, 1e38], dropout=[0.0, 0.3])
OPTIONS = {"epochs": 25, "patience": 2}


def sweep(settings=SETTINGS, seeds=3):
    return toys.fit(jreg.population(settings, seeds=seeds, resample=jreg.Bootstrap()), **OPTIONS)


@pytest.fixture(scope="module")
def whole():
    run = sweep()
    assert set(run.members.status) == {"finished", "stopped", "diverged"}
    return run


def assert_same(run, member, other, other_member):
    records = [r.history.query(f"member == {m}") for r, m in [(run, member), (other, other_member)]]
    np.testing.assert_allclose(*(r.drop(columns="member") for r in records), rtol=1e-3)
    assert_close(run.variables(member), other.variables(other_member), 1e-3)


@pytest.mark.parametrize(("setting", "seed"), [(1, 0), (3, 2)])
def test_a_member_alone_matches_itself_in_a_population(whole, setting, seed):
    assert_same(sweep([SETTINGS[setting]], [seed]), 0, whole, 3 * setting + seed)


@pytest.mark.parametrize(
    "forced",
    [
        Plan((18,), 1, 100),
        Plan((5, 2, 1), 3, 1),
        Plan((1,), 2, 0),
        Plan((4, 1), 2, 0, steps_per_call=3),
    ],
    ids=str,
)
def test_any_plan_gives_the_same_results(whole, forced, monkeypatch):
    monkeypatch.setattr(plan, "choose", lambda *_: forced)
    run = sweep()
    assert run.members.status.equals(whole.members.status)
    for member in range(12):
        assert_same(run, member, whole, member)


@pytest.mark.skipif(not parallel.on_cpu(), reason="an accelerator picks its kernels by shape")
def test_the_width_of_a_tile_changes_no_bit(monkeypatch):
    """Which tile a member is in depends on timing, and training magnifies any rounding."""

    def recipe(h):
        model = models.MLP(hidden=(64,), outputs=10)
        return jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optim.adam(0.01))

    def history(width):
        monkeypatch.setattr(plan, "choose", lambda *_: Plan((width,), 1, 4))
        members = jreg.population(seeds=8, resample=jreg.Bootstrap())
        return jreg.fit(recipe, members, *load_digits(return_X_y=True), epochs=4).history

    assert history(1).equals(history(8))


def test_an_accelerator_gets_the_widest_tile_that_fits(whole, monkeypatch):
    plans, choose = [], plan.choose
    monkeypatch.setattr(parallel, "on_cpu", lambda: False)
    monkeypatch.setattr(plan, "choose", lambda *a: plans.append((choose(*a), a)) or plans[-1][0])
    monkeypatch.setattr(plan, "_free_bytes", lambda: 8 << 30)
    run = sweep()
    chosen, (epoch, *_) = plans[0]
    assert (chosen.widths[0], chosen.threads) == (18, 1)
    assert 200 < choose(epoch, 10_000, 10 << 20).widths[0] < 819
    assert_same(run, 4, whole, 4)
    assert_close(run.ensemble().predict(toys.X), whole.ensemble().predict(toys.X), 1e-3)


@pytest.mark.skipif(not parallel.on_cpu(), reason="so small a tile gains nothing by narrowing")
def test_members_that_end_take_no_more_compute(monkeypatch):
    paid, advance = [], scheduler.Job.advance

    def counted(job, tile):
        result = advance(job, tile)
        paid.append(len(tile.members) * (result[1].epoch - tile.epoch).max())
        return result

    monkeypatch.setattr(scheduler.Job, "advance", counted)
    settings = [toys.SETTING | {"lr": lr} for lr in [1e38] * 8 + [1e-4] + [1e38] * 9]
    run = toys.fit(jreg.population(settings, resample=jreg.Bootstrap()), epochs=200)
    assert len(run.history) == 200 + 17
    assert sum(paid) < 1.2 * len(run.history)


def test_structures_mix_in_one_population():
    def recipe(h):
        optimizer = {"adam": optim.adam, "lion": optax.lion}[h["optimizer"]](0.01)
        model = models.MLP(hidden=h["hidden"], outputs=3)
        return jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optimizer)

    settings = [
        {"hidden": (4,), "optimizer": "adam"},
        {"hidden": (6, 5), "optimizer": "lion", "epochs": 5, "batch_size": 50},
    ]
    run = toys.fit(jreg.population(settings), recipe)
    assert run.history.groupby("member").size().tolist() == [3, 5]
    assert run.predict_members(toys.X).shape == (2, 100, 3)
    alone = toys.fit(
        jreg.population([{"hidden": (6, 5), "optimizer": "lion"}]), recipe, epochs=5, batch_size=50
    )
    assert_same(run, 1, alone, 0)


def test_a_seed_pairs_its_members_across_settings():
    run = sweep([toys.SETTING] * 2, seeds=2)
    assert_same(run, 0, run, 2)
    assert run.members.train_loss[0] != run.members.train_loss[1]


@pytest.mark.parametrize("groups", [1, 2])
def test_a_users_convolution_is_stepped_from_python_on_cpu_if_grouped(monkeypatch, groups):
    class Own(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = nn.Conv(80, (2,), feature_group_count=groups)
            return nn.Dense(3)(layer(x[..., None].repeat(40, 2) / 9).reshape(len(x), -1))

    plans, choose = [], plan.choose
    monkeypatch.setattr(plan, "choose", lambda *a: plans.append(choose(*a)) or plans[-1])
    losses = toys.fit_one(model=Own()).history.train_loss
    assert losses.is_monotonic_decreasing
    assert (plans[0].epochs_per_call == 0) == (parallel.on_cpu() and groups > 1)
