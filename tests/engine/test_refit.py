import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jreg
from jreg import losses, models
from tests import toys
from tests.toys import VALID, X, Y, assert_close

ALL = np.concatenate([X, VALID[0]]), np.concatenate([Y, VALID[1]])  # 5 steps an epoch, not 4


@pytest.fixture(scope="module")
def run():
    members = jreg.population(toys.settings(lr=[0.02, 0.1, 1e38]), seeds=2)
    return toys.fit(members, epochs=30, valid=VALID, patience=3)


def test_a_restart_takes_exactly_the_best_number_of_steps():
    """The output counts the steps, and validates best at 12."""

    def recipe(h):
        count = optax.stateless(lambda grads, params: jax.tree.map(jnp.ones_like, params))
        model = models.MLP(hidden=(), outputs=1)
        return jreg.Recipe(model=model, loss=losses.absolute, optimizer=count)

    x, y = np.zeros((150, 1), np.float32), np.full(150, 12.0)
    run = toys.fit(jreg.population(), recipe, x[:100], y[:100], epochs=9, valid=(x[100:], y[100:]))
    again = jreg.refit(run, x, y)
    assert (run.members.best_epoch[0], again.members.refit_steps[0]) == (3, 12)
    assert again.predict_members(x).tolist() == run.predict_members(x).tolist()
    assert again.history.train_loss.iloc[-1] == pytest.approx(1.5)  # before steps 11 and 12


def test_a_restart_on_the_same_rows_retraces_the_training(run):
    with pytest.warns(jreg.Notice, match="lack the run's validation rows"):
        again = jreg.refit(run, X, Y, top=2)
    assert_close(again.predict_members(X), run.predict_members(X)[:4], 1e-4)


def test_a_refitted_run_keeps_the_ranking_and_its_diverged_members(run, tmp_path):
    again = jreg.refit(run, *ALL)
    assert again.members.status.tolist() == ["finished"] * 4 + ["diverged"] * 2
    assert again.members.refit_steps[:4].tolist() == (4 * run.members.best_epoch[:4]).tolist()
    assert again.members.valid_loss.equals(run.members.valid_loss)
    assert again.ensemble().members == run.ensemble().members
    assert "valid_loss" not in again.history
    again.save(tmp_path)
    loaded = jreg.load(tmp_path, toys.mlp)
    assert loaded.members.equals(again.members)
    assert_close(loaded.ensemble().predict(X), again.ensemble().predict(X))
    with pytest.raises(ValueError, match="not itself refitted"):
        jreg.refit(again, *ALL)


def test_continuing_ends_when_the_old_validation_rows_first_reach_the_training_loss(run):
    again = jreg.refit(run, *ALL, strategy="continue", top=1, max_epochs=300)
    before = run.predict_members(X)[list(run.ensemble().members)]
    for member, row in again.members.iterrows():
        target = toys.cross_entropy(before[member], Y).mean()
        final = toys.cross_entropy(again.predict_members(VALID[0])[member], VALID[1]).mean()
        path = again.history.query("member == @member").old_valid_loss.values
        assert (row.target_loss, row.old_valid_loss) == pytest.approx((target, final), 1e-4)
        assert path[-1] < target <= path[:-1].min(initial=np.inf)
        assert not row.capped


def test_the_cap_is_reported_and_each_member_watches_its_own_fold():
    members = jreg.population(toys.settings(lr=[0.0]), resample=jreg.KFold(2))
    run = toys.fit(members)
    with pytest.warns(jreg.Notice, match="1 of 2 members hit the cap"):
        again = jreg.refit(run, X, Y, strategy="continue", max_epochs=4)
    # Nothing is learnt, and one member's training rows are the other's validation rows.
    assert_close(again.members.old_valid_loss.values, run.members.valid_loss.values)
    assert_close(again.members.target_loss.values, run.members.valid_loss.values[::-1])
    capped = again.members.capped
    assert capped.tolist() == (run.members.valid_loss > run.members.valid_loss.mean()).tolist()
    assert again.history.groupby("member").size().tolist() == np.where(capped, 4, 1).tolist()


def test_what_the_run_was_trained_with_is_never_dropped_in_silence(run, tmp_path):
    weight = np.arange(100) % 3
    weighted = toys.fit(jreg.population([toys.SETTING]), sample_weight=weight)
    assert_close(jreg.refit(weighted, X, Y).variables(0), weighted.variables(0))
    with pytest.raises(ValueError, match="trained with sample_weight"):
        jreg.refit(weighted, *ALL)
    run.save(tmp_path, report=False)
    with pytest.raises(ValueError, match="pass valid="):
        jreg.refit(jreg.load(tmp_path, toys.mlp), *ALL, strategy="continue")
    loaded = jreg.load(tmp_path, toys.mlp, data=(X, Y), valid=VALID)
    options = {"strategy": "continue", "top": 1, "max_epochs": 300}
    assert jreg.refit(loaded, *ALL, **options).members.equals(
        jreg.refit(run, *ALL, **options).members
    )


@pytest.mark.filterwarnings("ignore:refit is for all the rows")
def test_a_restart_keeps_batch_statistics_and_the_schedule_in_step():
    def recipe(h):
        optimizer = optax.sgd(optax.cosine_decay_schedule(0.3, h["total_steps"]))
        return dataclasses.replace(toys.mlp(h), model=toys.Normalized(), optimizer=optimizer)

    run = toys.fit(jreg.population([toys.SETTING]), recipe, epochs=12, valid=(X, (Y + 1) % 3))
    assert run.members.best_epoch[0] < 12
    assert_close(jreg.refit(run, X, Y).variables(0), run.variables(0))
