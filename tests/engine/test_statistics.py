import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jreg
from jreg import statistics
from tests import toys
from tests.toys import VALID, X, Y

TEST = toys.blobs(200, seed=2)


def table(scores):
    """Members from scores [setting, seed, fold], where NaN has diverged."""
    index = pd.MultiIndex.from_product(map(range, scores.shape), names=["setting", "seed", "fold"])
    status = np.where(np.isnan(scores.ravel()), "diverged", "finished")
    return pd.DataFrame({"score": scores.ravel(), "status": status}, index).reset_index()


def draw(rng, settings, seeds, folds):
    """Settings that are all alike. A seed's luck is shared by its folds, and partly by settings."""
    shapes = (1, seeds, 1), (settings, seeds, 1), (settings, seeds, folds)
    return sum(rng.standard_normal(shape) for shape in shapes)


@pytest.fixture(scope="module")
def run():
    settings = toys.settings(lr=[1e-4, 0.05], dropout=[0.0, 0.2])
    return toys.fit(jreg.population(settings, seeds=4), epochs=5, valid=VALID)


@pytest.mark.parametrize(("seeds", "folds"), [(2, 1), (5, 5), (10, 1)])
def test_the_intervals_cover_95_percent(seeds, folds):
    rng = np.random.default_rng(0)
    scores = np.concatenate([draw(rng, 1, seeds, folds) for _ in range(10_000)])
    summary = statistics.summarize(table(scores), ["score"])
    covered = (summary.score_low < 0) & (summary.score_high > 0)
    assert covered.mean() == pytest.approx(0.95, abs=0.007)


@pytest.mark.parametrize("rounded", [False, True], ids=["continuous", "few values"])
def test_identical_settings_are_called_different_at_most_5_percent_of_the_time(rounded):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(200):
        scores = draw(rng, 6, 3, 1)
        members = table(np.round(scores / 2) if rounded else scores)
        alarms += (
            statistics.differences(members, "score", 1, 0).verdict.isin(["better", "worse"]).any()
        )
    assert stats.binomtest(alarms, 200, 0.05, "greater").pvalue > 0.05


def test_differences_are_scipys_paired_test_with_bonferronis_correction():
    scores = draw(np.random.default_rng(1), 3, 8, 2) + np.array([0, -3, 3])[:, None, None]
    found = statistics.differences(table(scores), "score", 1, 0)
    for setting in (1, 2):
        expected, row = (
            stats.ttest_rel(scores[setting].mean(1), scores[0].mean(1)),
            found.loc[setting],
        )
        assert row.p_value == pytest.approx(2 * expected.pvalue)
        interval = expected.confidence_interval(0.975)
        assert (row.score_diff_low, row.score_diff_high) == pytest.approx(interval)
    assert found.verdict.tolist() == ["baseline", "better", "worse"]
    assert statistics.differences(table(scores), "score", -1, 0).verdict[1] == "worse"


def test_one_seed_has_no_interval_and_no_verdict_however_many_folds():
    members = table(np.array([[[1, 1.1, 0.9]], [[5, 5.1, 4.8]]]))
    found = statistics.differences(members, "score", 1, 0).loc[1]
    assert np.isnan([found.score_diff_low, found.p_value]).all()
    assert found.verdict == "unclear"
    assert statistics.summarize(members, ["score"]).score_low.isna().all()


def test_diverging_never_helps():
    scores = draw(np.random.default_rng(0), 2, 8, 2) / 100 + np.array([0, -5])[:, None, None]
    scores[1, 0, 0] = np.nan
    found = statistics.differences(table(scores), "score", 1, 0).loc[1]
    assert (found.pairs, found.verdict) == (7, "unclear")
    ranked = statistics.rank(statistics.summarize(table(scores), ["score"]), "score", 1)
    assert ranked.diverged.tolist() == [0, 1]


def test_the_summary_compares_test_scores_but_ranks_by_validation(run):
    baseline = {"lr": 1e-4, "dropout": 0}
    summary = run.summary(TEST, metric="accuracy", baseline=baseline, intervals="seeds")
    assert summary.valid_accuracy.is_monotonic_decreasing
    right = (run.predict_members(TEST[0]).argmax(-1) == TEST[1]).mean(1).reshape(4, 4)
    best = summary.iloc[0]
    expected = stats.ttest_rel(right[best.setting], right[0])
    assert best.test_accuracy_diff == pytest.approx((right[best.setting] - right[0]).mean())
    assert (best.p_value, best.verdict) == (pytest.approx(3 * expected.pvalue, 1e-4), "better")
    assert summary.equals(run.summary(TEST, metric="test_accuracy", baseline=0, intervals="seeds"))
    assert "valid_loss_diff" in run.summary(metric="loss", baseline=0)


def test_a_group_averages_its_settings_within_a_seed(run):
    summary = run.summary(by="lr", baseline=1e-4, metric="loss", intervals="seeds")
    by_seed = run.members.groupby(["lr", "seed"]).valid_loss.mean()
    high = stats.ttest_1samp(by_seed[0.05], 0).confidence_interval().high
    assert (summary.lr.tolist(), summary.members.tolist()) == ([0.05, 1e-4], [8, 8])
    assert summary.valid_loss_high[0] == pytest.approx(high)
    assert summary.p_value[0] == pytest.approx(stats.ttest_rel(by_seed[0.05], by_seed[1e-4]).pvalue)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "auc"}, "metric must be one of"),
        ({"metric": "test_loss"}, "metric must be one of"),
        ({"intervals": "rows"}, "intervals must be one of seeds_and_rows, seeds"),
        ({"margin": 0}, "margin must be above 0"),
        ({"groups": [1, 2]}, "groups labels the test rows"),
        ({"test": TEST, "groups": [1, 2]}, "groups must have one label per row, 200"),
        ({"by": "rate"}, "by names 'rate'"),
        ({"baseline": {"lr": 0.05}}, "fits 2 rows"),
        ({"baseline": 4}, "fits 0 rows"),
    ],
)
def test_a_bad_option_is_named(run, options, message):
    with pytest.raises(ValueError, match=message):
        run.summary(**options)


@pytest.mark.parametrize(
    ("rows", "stage"),
    [(VALID, "valid"), ((VALID[0][:9:-1], VALID[1][:9:-1]), "valid"), ((X, Y), "train")],
)
def test_rows_that_chose_the_epoch_are_never_called_a_test(run, rows, stage):
    if stage == "train":
        run = toys.fit(
            jreg.population(toys.settings(lr=[0.1, 0.2]), seeds=4, resample=jreg.Bootstrap())
        )
    with pytest.warns(jreg.Notice, match=f"are the run's {stage}"):
        summary = run.summary(test=rows, baseline=0)
    assert not [name for name in summary if "test" in name]
    assert f"ensemble_{stage}_rows_loss" in summary


def test_a_loaded_run_knows_its_validation_rows_too(run, tmp_path):
    run.save(tmp_path, report=False)
    with pytest.warns(jreg.Notice):
        assert "test_loss" not in jreg.load(tmp_path, toys.mlp).summary(test=VALID)


@pytest.mark.parametrize("distinct", [2, 100])
def test_fresh_rows_that_repeat_old_ones_by_chance_are_a_test(distinct):
    first, second = np.random.default_rng(0).integers(distinct, size=(2, 100))
    run = toys.fit(jreg.population([toys.SETTING]), x=X[first], y=Y[first])
    assert "test_loss" in run.summary(test=(X[second], Y[second]))
