import dataclasses

import numpy as np
import optax
import optuna
import pandas as pd
import pytest
from scipy import stats

import jreg
from jreg import losses, search
from tests import toys
from tests.toys import VALID, X, Y, assert_close

pytestmark = pytest.mark.filterwarnings("ignore::jreg.checks.Notice")
SPACE = {"lr": search.log_uniform(1e-4, 1), "dropout": search.uniform(0, 0.5), "l2": 1e-4}
STRATEGIES = ["random", "quasi_random", "coarse_to_fine", "halving", "bayesian"]
POINTS = (np.arange(6000) + 0.5) / 6000


def annealed(h):
    rate = optax.cosine_decay_schedule(h["lr"], h["total_steps"])
    return dataclasses.replace(toys.mlp(h), optimizer=optax.adam(rate))


def tune(space=SPACE, recipe=annealed, **options):
    options = {"trials": 18, "epochs": 9, "batch_size": 32, "valid": VALID} | options
    return jreg.tune(recipe, space, X, Y, **options)


def test_dimensions_have_their_distributions():
    for dimension, expected in [
        (search.uniform(-1, 3), stats.uniform(-1, 4)),
        (search.log_uniform(1e-4, 1), stats.loguniform(1e-4, 1)),
        (search.integer(2, 7), stats.randint(2, 8)),
    ]:
        assert [dimension.at(u) for u in POINTS] == pytest.approx(expected.ppf(POINTS))
    assert {search.integer(16, 64, step=16).at(u) for u in (0, 0.3, 0.6, 1)} == {16, 32, 48, 64}
    assert search.integer(1, 1000, log=True).at(0.5) == 22
    assert list(map(repr, search.choice([0, 0.5, [1, 2]]).options)) == ["0.0", "0.5", "(1, 2)"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_trial_is_the_start_of_a_plain_fit_and_rounds_compile_nothing(strategy, compilations):
    seen = []
    found = tune(strategy=strategy, progress=lambda *call: seen.append((*call, len(compilations))))
    assert {count for done, _, count in seen if done} == {len(compilations)}
    assert (seen == sorted(seen), seen[-1][:2]) == (True, (162, 162))
    plain = toys.fit(
        jreg.population(found.run.record.population.settings), annealed, epochs=9, valid=VALID
    )
    both = found.run.history.merge(plain.history, on=["member", "epoch"])
    assert len(both) == len(found.run.history) == found.trials.epochs_run.sum()
    assert_close(both.valid_loss_x.values, both.valid_loss_y.values, 1e-2)
    assert found.best["lr"] == found.run.members.lr[found.run.members.valid_loss.idxmin()]
    assert found.trials.valid_loss[0] < 1.1 * plain.members.valid_loss.min()
    assert (found.trials.pruned == (found.trials.epochs_run < 9)).all()


def test_the_seed_decides_the_draws_and_quasi_random_ones_leave_no_gap():
    first, again, other = (tune(trials=16, seed=seed, epochs=1).trials for seed in (0, 0, 1))
    assert first.lr.equals(again.lr)
    assert not set(first.lr) & set(other.lr)
    assert sorted((first.dropout * 32).astype(int)) == list(range(16))


def test_halving_keeps_the_best_third_by_their_mean_over_folds():
    found = tune(strategy="halving", valid=None, resample=jreg.KFold(2), seeds=2)
    trials, history = found.trials.set_index("setting"), found.run.history
    assert trials.epochs_run.value_counts().to_dict() == {1: 12, 3: 4, 9: 2}
    assert set(trials.members) == {4}
    first = history[history.epoch == 1].groupby(history.member // 4).valid_loss.mean()
    assert set(first.nsmallest(6).index) == set(trials.index[trials.epochs_run > 1])
    assert set(found.run.members.status) == {"finished", "stopped"}


def test_coarse_to_fine_lengthens_its_runs_and_narrows_its_range():
    rounds = tune(strategy="coarse_to_fine").trials.groupby("round")
    assert rounds.epochs_run.min().tolist() == [1, 3, 9]
    assert (np.log10(rounds.lr.max() / rounds.lr.min()) <= [4, 2, 1]).all()


def test_bayesian_search_homes_in_and_its_study_opens(tmp_path):
    url = f"sqlite:///{tmp_path / 'live.db'}"
    strategy = search.Bayesian(batch=4, prune=False, storage=url)
    space = SPACE | {"lr": search.log_uniform(1e-9, 1), "tag": search.choice([(1, 2), None])}
    options = {"trials": 28, "monitor": "accuracy", "out": tmp_path / "run", "report": False}
    found = tune(space, strategy=strategy, **options)
    trials = found.trials.sort_values("setting")
    assert (trials.lr[-12:] > 1e-3).mean() > 0.6  # a third of the range is
    assert trials["round"].value_counts().tolist() == [4] * 7
    for storage in (url, f"sqlite:///{tmp_path / 'run' / 'study.db'}"):
        study = optuna.load_study(study_name=None, storage=storage)
        assert [trial.params["lr"] for trial in study.trials] == trials.lr.tolist()
        assert study.best_value == pytest.approx(trials.valid_accuracy.max())
    assert "live.db" not in (tmp_path / "run" / "run.json").read_text()


@pytest.mark.parametrize("strategy", ["halving", "bayesian"])
def test_trials_that_diverge_or_stop_are_passed_over(strategy):
    space = SPACE | {"lr": search.choice([0.05, 1e38])}
    found = tune(space, strategy=strategy, patience=1, snapshots=3)
    assert found.best["lr"] == 0.05
    assert found.trials.diverged.sum() == (found.trials.lr > 1).sum() > 0
    assert found.study().best_params["lr"] == 0.05
    assert len(found.run.ensemble(top=2, snapshots=True)) >= 2


def test_it_says_when_the_best_value_is_at_an_edge():
    with pytest.warns(jreg.Notice, match="best lr is at the high edge"):
        assert tune(toys.SETTING | {"lr": search.log_uniform(1e-6, 1e-3)}).edges == {"lr": "high"}
    assert tune(toys.SETTING | {"lr": search.log_uniform(1e-5, 1e3)}).edges == {}


def test_a_setting_that_is_drawn_twice_trains_once():
    space = toys.SETTING | {"epochs": search.integer(1, 3)}
    for strategy in STRATEGIES:
        assert len(tune(space, toys.mlp, strategy=strategy).run) <= 3


def test_unlike_losses_are_compared_by_a_shared_metric():
    def recipe(h):
        loss = losses.cross_entropy_with(smoothing=h["smoothing"])
        return dataclasses.replace(toys.mlp(h), loss=loss)

    found = tune(toys.SETTING | {"smoothing": search.uniform(0, 0.9)}, recipe, trials=2)
    assert found.run.ranked_by == "valid_accuracy"


def test_a_saved_search_opens_and_the_same_call_returns_it(tmp_path):
    options = {"strategy": "halving", "out": tmp_path, "report": False}
    found, calls = tune(**options), []
    pd.testing.assert_frame_equal(search.Search(jreg.load(tmp_path, annealed)).trials, found.trials)
    assert tune(**options, progress=lambda *call: calls.append(call)).best == found.best
    assert not calls
    with pytest.raises(FileExistsError, match="holds another run"):
        tune(**options, seed=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: search.log_uniform(0, 1), "must start above 0"),
        (lambda: search.uniform(1, 1), "low < high"),
        (lambda: search.uniform(0, np.inf), "finite numbers"),
        (lambda: search.integer(1, 4, step=2), "step of 2"),
        (lambda: search.integer(1.5, 4), "whole number"),
        (lambda: search.choice("ab"), "list of values"),
        (lambda: search.choice([]), "no values"),
        (lambda: tune(SPACE | {"l2": [0, 1]}), r"search.choice\(\[0, 1\]\)"),
        (lambda: tune(SPACE | {"dropout": search.uniform(0, 1.1)}), "dropout must be"),
        (lambda: tune(valid=None), "needs rows to validate on"),
        (lambda: tune(strategy="grid"), "strategy must be one of"),
        (lambda: tune(trials=10**7), "past the limit"),
    ],
)
def test_a_bad_search_is_refused_before_anything_compiles(call, message, compilations):
    with pytest.raises(ValueError, match=message):
        call()
    assert not compilations


def test_a_comparison_tunes_alike_and_then_uses_fresh_seeds(tmp_path):
    methods = {
        "crawl": toys.SETTING | {"lr": search.log_uniform(1e-6, 1e-5)},
        "walk": toys.SETTING | {"lr": search.log_uniform(1e-2, 1e-1)},
        "fixed": toys.SETTING,
    }
    options = {"trials": 4, "seeds": 5, "tuning_seeds": 2, "epochs": 9, "batch_size": 32}
    test = toys.blobs(200, seed=2)
    options |= {"out": tmp_path, "report": False}
    found = jreg.compare(annealed, methods, X, Y, test=test, valid=VALID, **options)
    assert (len(list(tmp_path.glob("*/run.json"))), list(tmp_path.glob("*/*.html"))) == (4, [])
    assert [len(tuning.run) for tuning in found.searches.values()] == [8, 8, 2]
    assert set(found.run.members.seed) == {2, 3, 4, 5, 6}
    assert set(found.searches["walk"].run.members.seed) == {0, 1}
    summary = found.summary().set_index("method")
    assert summary.lr.walk == found.searches["walk"].best["lr"]
    assert (summary.verdict.walk, summary.verdict.crawl) == ("better", "baseline")
    assert summary.test_accuracy_diff.walk > 0.3
    with pytest.raises(ValueError, match="among the validation rows"):
        jreg.compare(annealed, methods, X, Y, test=VALID, valid=VALID, **options)
