"""Intervals over seeds and rows: their arithmetic, their inputs from a run, and what they say."""

import dataclasses
import itertools
import re
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import simulate_intervals
from scipy import stats
from sklearn import metrics as reference

import jreg
from jreg import parallel, scoring, statistics, tables
from jreg.statistics import aggregation
from jreg.training import block_sums, resampling
from tests import toys
from tests.sweeps.common import stopping_after
from tests.toys import VALID, X, Y

TEST = toys.blobs(200, seed=2)
SETTINGS = toys.settings(lr=[1e-4, 0.05], dropout=[0.0, 0.2])


@pytest.fixture(scope="module")
def run():
    return toys.fit(jreg.population(SETTINGS, seeds=4), epochs=5, valid=VALID)


def draw_scores(rng, trials, seeds, rows, spreads=(0.05, 1.0, 0.5)):
    shapes = (trials, seeds, 1), (trials, 1, rows), (trials, seeds, rows)
    return sum(
        spread * rng.standard_normal(shape) for spread, shape in zip(spreads, shapes, strict=True)
    )


def get_losses(run, rows):
    logits = run.predict_members(rows[0])
    return np.array([toys.cross_entropy(own, rows[1]) for own in logits])


def get_interval(table, score):
    return table[[f"{score}_low", f"{score}_high"]].to_numpy(float).T


def test_the_variance_components_are_those_of_a_two_way_analysis_of_variance():
    (values,) = draw_scores(np.random.default_rng(0), 1, 8, 50, (1, 1, 1))
    by_seed, by_row = values.mean(1, keepdims=True), values.mean(0, keepdims=True)
    residual = np.square(values - by_seed - by_row + values.mean()).sum() / (7 * 49) / 400
    expected = by_seed.var(ddof=1) / 8 - residual, by_row.var(ddof=1) / 50 - residual, residual
    assert np.ravel(statistics.score_rows(values[None]).estimate()[2:5]) == pytest.approx(expected)


@pytest.mark.parametrize(("seeds", "rows"), [(3, 100), (10, 100), (30, 1000)])
def test_intervals_cover_and_are_no_wider_than_the_spread_calls_for(seeds, rows):
    scores = statistics.score_rows(draw_scores(np.random.default_rng(0), 1500, seeds, rows))
    estimate = scores.estimate()
    low, high = estimate.compute_interval()
    assert 0.935 < np.mean((low < 0) & (high > 0)) < 0.975
    assert np.mean(high - low) < (1.25 if seeds == 3 else 1.1) * 3.92 * estimate.mean.std()
    assert ((estimate.compute_p_value() < 0.05) == ((low > 0) | (high < 0))).all()


def test_an_interval_stays_in_bounds_and_never_claims_certainty():
    is_correct = np.ones((2, 3, 50))
    is_correct[1, :, 0] = 0
    low, high = statistics.score_rows(is_correct).estimate().compute_interval()
    wilson = [stats.binomtest(count, 50).proportion_ci(method="wilson").low for count in (50, 49)]
    assert low == pytest.approx(wilson, abs=0.005) and high.max() <= 1
    assert tables.estimate(0.98, high[1], low=low[1]) == f"0.9800 [{low[1]:.4f}, {high[1]:.4f}]"
    outlier = statistics.score_rows(np.r_[100.0, np.full(49, 0.01)] * np.ones((1, 3, 1)))
    assert outlier.estimate().compute_interval()[0] > 0


@pytest.mark.parametrize("is_cpu", [True, False], ids=["cpu", "accelerator"])
def test_a_summary_equals_the_statistics_of_the_scores_per_row(run, is_cpu, monkeypatch):
    monkeypatch.setattr(parallel, "on_cpu", lambda: is_cpu)
    monkeypatch.setattr(block_sums, "get_slab_size", lambda network: 256)
    test = toys.blobs(700, seed=3)
    summary = run.summary(test, metric="loss", baseline=0).sort_values("setting")
    for name, rows in {"valid_loss": VALID, "test_loss": test}.items():
        scores = statistics.score_rows(get_losses(run, rows).reshape(4, 4, -1), (0, np.inf))
        np.testing.assert_allclose(
            get_interval(summary, name), scores.estimate().compute_interval(), 1e-3
        )
    gaps = (scores[1:] - scores[[0]]).estimate()
    np.testing.assert_allclose(
        get_interval(summary[1:], "test_loss_diff"), gaps.compute_interval(3), atol=1e-4
    )
    ensemble = run.ensemble(range(8, 12)).score(*test)["loss"]
    low, high = get_interval(summary, "ensemble_test_loss")[:, 2]
    assert (
        summary.ensemble_test_loss.iloc[2] == pytest.approx(ensemble, 1e-4)
        and low < ensemble < high
    )
    assert high - low == pytest.approx(np.ptp(get_interval(summary, "test_loss")[:, 2]), 0.2)


def test_copies_of_a_row_count_once_if_they_are_a_group(run):
    copies, groups = [np.repeat(part, 5, 0) for part in TEST], np.repeat(np.arange(200), 5)
    expected = get_interval(run.summary(TEST), "test_accuracy")
    grouped = run.summary(copies, groups=groups.astype(str))
    np.testing.assert_allclose(get_interval(grouped, "test_accuracy"), expected, 1e-4)
    assert "1,000 rows in 200 groups" in tables.caption(grouped)
    assert np.ptp(get_interval(run.summary(copies), "test_accuracy")[:, 0]) < 0.8 * np.ptp(
        expected[:, 0]
    )


def test_rows_of_weight_zero_do_not_narrow_an_interval(run):
    weighted = run.summary((*TEST, 3.0 * (np.arange(200) < 60)))
    expected = run.summary([part[:60] for part in TEST])
    np.testing.assert_allclose(*(get_interval(t, "test_loss") for t in (weighted, expected)), 1e-4)


@pytest.mark.parametrize("kind", ["folds", "bags", "valid"])
def test_validation_rows_keep_their_groups_whole(kind):
    x, y, groups = np.repeat(X[:20], 5, 0), np.repeat(Y[:20], 5), np.repeat(np.arange(20), 5)
    resample = {"folds": jreg.KFold(2, groups=groups), "bags": jreg.Bootstrap(groups=groups)}.get(
        kind
    )
    options = {"valid": (x + 1, y), "valid_groups": groups} if kind == "valid" else {}
    run = toys.fit(jreg.population([toys.SETTING], seeds=2, resample=resample), x=x, y=y, **options)
    samples = run.valid_samples
    assert samples.weights.shape[1] == 20 and set(samples.weights.flat) <= {0, 5}
    means = samples.sums["loss"].sum(1) / samples.weights.sum(1)
    assert means == pytest.approx(run.members.valid_loss.to_numpy(), 1e-3)
    for bits in run.record.held_out.values():
        assert set(np.bincount(groups[resampling.unpack(bits)])) <= {0, 5}


def test_a_dataset_metric_is_bootstrapped_over_the_same_rows_for_every_member():
    def accuracy(outputs, y, weights):  # which ignores the weights, so its rows are resampled
        return (outputs.argmax(1) == y).mean()

    scores = {
        "auc": jreg.metrics.roc_auc,
        "accuracy": jreg.metrics.accuracy,
        "again": jreg.metrics.DatasetMetric(accuracy),
    }
    members = jreg.population(toys.settings(lr=[0.02, 0.0201]), seeds=3)
    run = toys.fit(members, lambda h: dataclasses.replace(toys.mlp(h), metrics=scores), epochs=15)
    summary = run.summary(TEST, metric="auc", baseline=0).sort_values("setting")
    probabilities = [run.ensemble([member]).predict(TEST[0]) for member in range(3)]

    def compute_auc(rows):
        return np.mean(
            [
                reference.roc_auc_score(TEST[1][rows], p[rows], multi_class="ovr")
                for p in probabilities
            ]
        )

    spread = np.std(list(map(compute_auc, np.random.default_rng(0).integers(200, size=(60, 200)))))
    estimate = run.collect_scores(run.score_test(TEST), "auc", [], "seeds_and_rows")[3].estimate()
    assert np.sqrt(estimate.row_variance + estimate.interaction)[0] == pytest.approx(spread, 0.25)
    assert np.ptp(get_interval(summary, "test_auc_diff")[:, 1]) < spread / 2
    np.testing.assert_allclose(
        *(get_interval(summary, f"test_{n}") for n in ("again", "accuracy")), atol=0.015
    )


@pytest.mark.parametrize("keep", [None, 2])
def test_a_saved_resumed_and_extended_run_has_the_same_intervals(keep, tmp_path):
    def fit(seeds, **options):
        members = jreg.population(SETTINGS[1:3], seeds=seeds, resample=jreg.Bootstrap())
        return toys.fit(members, report=False, **options)

    expected = fit(3).summary(baseline=0)
    fit(2, keep=keep, out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit(3, keep=keep, out=tmp_path, progress=stopping_after(2))
    for actual in (fit(3, keep=keep, out=tmp_path), jreg.load(tmp_path, toys.mlp)):
        pd.testing.assert_frame_equal(actual.summary(baseline=0), expected, rtol=1e-3)


def test_a_refitted_run_keeps_the_intervals_of_its_validation(run):
    refitted = jreg.refit(run, np.vstack([X, VALID[0]]), np.r_[Y, VALID[1]], top=2)
    np.testing.assert_allclose(
        *(get_interval(r.summary()[:2], "valid_loss") for r in (refitted, run))
    )


def test_an_older_run_has_no_verdict_until_it_is_given_its_rows(tmp_path):
    directory = shutil.copytree(toys.ROOT / "tests/runs/checkpoint-3/finished", tmp_path / "run")
    old = jreg.load(directory, toys.mlp)
    with pytest.warns(jreg.Notice, match="pass data= or valid= to jreg.load"):
        summary = old.summary(baseline=0)
    assert set(summary.verdict) == {"baseline", "unknown"}
    assert summary[["valid_loss_low", "p_value"]].isna().all(axis=None)
    assert "no verdict" in old.conclusion()
    assert "no intervals or verdicts" in jreg.report.rebuild(directory).read_text("utf-8")
    with warnings.catch_warnings(action="error", category=jreg.Notice):
        assert old.summary(baseline=0, intervals="seeds").p_value.count() == 1
        assert jreg.load(directory, toys.mlp, data=(X, Y)).summary(baseline=0).p_value.count() == 1


def test_memory_does_not_grow_with_rows_and_is_capped_for_many_members(run, monkeypatch):
    rows = toys.blobs(3000, seed=4)
    tested = run.score_test(rows)
    monkeypatch.setattr(scoring, "_MAX_SUMS", 16 * 40)
    merged = run.score_test(rows)
    assert (tested.samples.weights.shape, merged.samples.weights.shape) == ((16, 256), (16, 32))
    pd.testing.assert_frame_equal(tested.singles, merged.singles, rtol=1e-5)


@pytest.mark.parametrize(
    ("spreads", "source"), [((3, 0.1, 0.1), "seeds"), ((0.001, 1, 0.1), "rows")]
)
def test_the_advised_number_of_seeds_or_rows_settles_a_difference(spreads, source):
    rng, sizes = np.random.default_rng(1), {"seeds": 200, "rows": 100}
    (values,) = draw_scores(rng, 1, *sizes.values(), spreads)
    gap = float(statistics.score_rows(values[None]).estimate().standard_error[0]) * 1.4
    row = statistics.compare_scores(
        "gap", statistics.score_rows((values - values.mean() + gap)[None]), 1
    ).iloc[0]
    assert (row.verdict, row.limited_by) == ("unclear", source)
    sizes[source] = int(row[f"{source}_needed"])
    larger = statistics.score_rows(gap + draw_scores(rng, 400, *sizes.values(), spreads))
    assert 0.55 < np.mean(larger.estimate().compute_p_value() < 0.05) < 0.95


def test_a_difference_inside_the_margin_is_equivalent(run):
    options = {"metric": "loss", "baseline": 0}
    summary = run.summary(TEST, margin=0.05, **options).sort_values("setting")
    assert summary.verdict.tolist() == ["baseline", "equivalent", "better", "better"]
    reach = abs(get_interval(summary, "test_loss_diff")[:, 1]).max()
    assert "equivalent" not in run.summary(TEST, margin=0.99 * reach, **options).verdict.tolist()
    identical = statistics.score_rows(np.zeros((1, 3, 100)))
    verdicts = [
        statistics.compare_scores("gap", identical, 1, margin=m).verdict[0] for m in (0.01, 0.05)
    ]
    assert verdicts == ["unclear", "equivalent"]


def test_the_probability_of_improvement_and_the_interquartile_mean_are_scipys(run):
    summary = run.summary(TEST, baseline=2).set_index("setting")
    scores = run.score_members(*TEST).test_accuracy.to_numpy().reshape(4, 4)
    assert summary.probability_better[3] == stats.mannwhitneyu(scores[3], scores[2]).statistic / 16
    assert summary.test_accuracy_iqm.sort_index().tolist() == pytest.approx(
        stats.trim_mean(scores, 0.25, 1)
    )
    for count in range(1, 12):
        values = np.random.default_rng(count).normal(size=count)
        actual = aggregation.compute_interquartile_mean(np.r_[np.nan, values])
        assert actual == pytest.approx(stats.trim_mean(values, 0.25))


def test_effects_are_the_contrasts_of_a_factorial_design(run):
    effects = run.effects(TEST, metric="loss", intervals="seeds")
    (a, b), (c, d) = get_losses(run, TEST).mean(1).reshape(2, 2, 4)
    contrasts = [(c + d - a - b) / 2, (b + d - a - c) / 2, d - c - b + a]
    assert effects.key.tolist() == ["lr", "dropout", "lr × dropout"]
    assert effects.test_loss_diff.tolist() == pytest.approx(np.mean(contrasts, 1), abs=1e-5)
    p_values = np.minimum(stats.ttest_1samp(contrasts, 0, axis=1).pvalue * [2, 2, 1], 1)
    assert effects.p_value.tolist() == pytest.approx(p_values, 1e-2)
    by_rate = run.summary(TEST, metric="loss", by="lr", baseline=1e-4).iloc[0]
    with_rows = run.effects(TEST, metric="loss").iloc[0]
    assert with_rows.p_value == pytest.approx(2 * by_rate.p_value, 1e-3)
    with pytest.raises(ValueError, match="effects needs a grid"):
        toys.fit(jreg.population(SETTINGS[:3], seeds=4), valid=VALID).effects()


def test_the_conclusion_states_each_effect_with_its_interval(run):
    effect = run.effects(metric="loss").iloc[0]
    pattern = (
        r"Lr 0.05 lowers the validation loss by (\S+) \(95%: (\S+) to (\S+)\), compared with lr "
        r"0.0001\. Dropout makes no detectable difference to the validation loss\. For dropout, the"
    )
    stated = list(map(float, re.match(pattern, run.conclusion(metric="loss")).groups()))
    assert stated == pytest.approx(
        -effect[["valid_loss_diff", "valid_loss_diff_high", "valid_loss_diff_low"]], abs=0.01
    )
    assert "Dropout changes the validation loss by less than 0.3." in run.conclusion(
        metric="loss", margin=0.3
    )
    assert "One seed gives no interval" in toys.fit(jreg.population(SETTINGS)).conclusion()


def test_an_unclear_conclusion_gives_the_sample_size_that_would_settle_it():
    members = jreg.population(toys.settings(dropout=[0.0, 0.2]), seeds=2)
    conclusion = toys.fit(members, valid=VALID).conclusion(metric="accuracy")
    assert re.search(
        r"no detectable difference.* needs about [\d,]+ (seeds|rows|times)", conclusion
    )


def test_aggregate_follows_the_definitions_of_a_stratified_bootstrap():
    members = jreg.population(toys.settings(lr=[0.003, 0.05]), seeds=6)
    runs = {
        seed: toys.fit(members, toys.mlp, *toys.blobs(100, seed), valid=VALID) for seed in (5, 6, 7)
    }
    tests = {seed: toys.blobs(200, seed + 10) for seed in runs}
    scores = np.stack(
        [runs[n].score_members(*tests[n]).test_accuracy.values.reshape(2, 6) for n in runs], 2
    )
    definitions = {  # of [seed, data set]
        "iqm": lambda s: stats.trim_mean(s, 0.25, axis=None),
        "mean": lambda s: s.mean(0).mean(),
        "median": lambda s: np.median(s.mean(0)),
    }
    draws = np.random.default_rng(1).integers(6, size=(2000, 6, 3))
    for name, definition in definitions.items():
        options = {"statistic": name, "baseline": {"lr": 0.003}}
        table = jreg.aggregate(runs, tests, intervals="seeds", **options)
        assert table.lr.tolist() == [0.05, 0.003] and table.verdict.tolist() == [
            "better",
            "baseline",
        ]
        assert table.test_accuracy.tolist() == pytest.approx(list(map(definition, scores[::-1])))
        replicates = [definition(np.take_along_axis(scores[1], draw, 0)) for draw in draws]
        interval = get_interval(table, "test_accuracy")[:, 0]
        assert interval == pytest.approx(np.percentile(replicates, [2.5, 97.5]), abs=0.005)
        with_rows = jreg.aggregate(runs, tests, **options)
        assert np.ptp(get_interval(with_rows, "test_accuracy")[:, 0]) > 1.2 * np.ptp(interval)
    pairs = [stats.mannwhitneyu(scores[1, :, i], scores[0, :, i]).statistic / 36 for i in range(3)]
    assert table.probability_better[0] == pytest.approx(np.mean(pairs))
    assert "the rows of 3 data sets" in tables.latex(with_rows, captioned=True)
    halved = jreg.aggregate(runs, tests, statistic="median", normalize=dict.fromkeys(runs, (0, 2)))
    assert halved.test_accuracy.tolist() == pytest.approx(table.test_accuracy / 2)


def test_an_aggregate_over_fresh_rows_and_seeds_covers_the_truth():
    rng, hits = np.random.default_rng(0), []
    for _ in range(400):
        strata = [
            statistics.score_rows(draw_scores(rng, 1, 5, 100, (0.1, 1, 0.5))) for _ in range(3)
        ]
        replicates = aggregation.AGGREGATES["mean"](
            [aggregation.resample_runs(rng, s, 400) for s in strata]
        )
        hits.append(0.025 < np.mean(replicates > 0) < 0.975)
    assert 0.93 < np.mean(hits) < 0.995


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jreg.Notice")
class TestSimulation:
    """The quick form of scripts/simulate_intervals.py. Limits apply to means over its cases."""

    def test_on_fresh_test_rows(self, monkeypatch):
        monkeypatch.setattr(simulate_intervals, "POOL_ROWS", 50_000)
        cases = (simulate_intervals.BALANCED, {100: 150}), (simulate_intervals.GROUPED, {500: 80})
        results = pd.DataFrame(
            itertools.chain(*(simulate_intervals.simulate_test_rows(*c) for c in cases))
        )
        assert results["coverage"].mean() >= 0.93 and results["false verdicts"].mean() <= 0.07
        assert results["ensemble's coverage"].mean() >= 0.93
        assert results.query("seeds > 3")[["width", "difference's width"]].mean().max() <= 1.15

    @pytest.mark.parametrize("kind", ["5 folds", "bags"])
    def test_on_fresh_training_sets(self, kind):
        task = simulate_intervals.BALANCED
        results = pd.DataFrame(
            simulate_intervals.simulate_held_out_rows(task, 100, 80, kind, seeds=3)
        )
        assert results["coverage"].mean() >= 0.9 and results["false verdicts"].mean() <= 0.1
