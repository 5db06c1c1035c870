import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jreg
from jreg import losses, models, optim
from tests import toys
from tests.toys import VALID, X, Y, assert_close


@pytest.fixture(scope="module")
def run():
    settings = toys.settings(lr=[1e-4, 0.05])
    return toys.fit(jreg.population(settings, seeds=4, resample=jreg.Bootstrap()), epochs=10)


def held_out(seed):
    return np.bincount(np.random.default_rng(seed).choice(100, 100), minlength=100) == 0


def test_the_tables_have_their_documented_columns(run):
    scores = ["train_loss", "valid_loss", "valid_accuracy"]
    places = ["setting", "seed", "fold", "status", "best_epoch"]
    assert list(run.members) == [*toys.SETTING, *places, *scores]
    assert list(run.history) == ["member", "epoch", *scores, "penalty/l2"]
    assert len(run.history) == 80


@pytest.mark.parametrize("rows", [1, 129, 5000])
def test_members_predict_as_their_variables_do(run, rows):
    x, model = toys.blobs(rows)[0], models.MLP(hidden=(8,), outputs=3)
    outputs = run.predict_members(x)
    assert outputs.shape == (8, rows, 3)
    assert_close(outputs[5], model.apply(run.variables(5), x))


def test_a_member_validates_on_the_rows_that_its_bag_left_out(run):
    for logits, member in zip(run.predict_members(X), run.members.itertuples(), strict=True):
        rows = held_out(member.seed)
        assert member.valid_loss == pytest.approx(toys.cross_entropy(logits, Y)[rows].mean(), 1e-4)


def test_the_ensemble_averages_the_best_settings_probabilities(run):
    probabilities = special.softmax(run.predict_members(X), -1)
    assert_close(run.ensemble().predict(X), probabilities[4:].mean(0))
    assert_close(run.ensemble().std(X), probabilities[4:].std(0))
    odd = run.members.seed % 2 == 1
    for members in ([1, 3, 5, 7], odd, odd.to_numpy(), run.members[odd]):
        assert_close(run.ensemble(members).predict(X), probabilities[1::2].mean(0))
    with pytest.raises(ValueError, match="members 0 to 7"):
        run.ensemble([8])


def test_a_row_in_every_bag_has_no_prediction_and_is_counted(run):
    held = np.array([held_out(seed) for seed in range(4)])
    known, predicted = held.any(0), run.predict_held_out()
    probabilities = special.softmax(run.predict_members(X)[4:, known], -1)
    expected = probabilities.mean(0, where=held[:, known, None])
    assert_close(predicted[known], expected)
    assert np.isnan(predicted[~known]).all()
    scores = run.score_held_out()
    assert scores["left_out"] == (~known).sum() > 0
    assert scores["accuracy"] == pytest.approx((expected.argmax(1) == Y[known]).mean())


def test_the_summary_has_students_intervals_and_the_ensembles_score(run):
    best = run.summary(test=VALID, intervals="seeds").iloc[0]
    logits = run.predict_members(VALID[0])[4:]
    singles = [toys.cross_entropy(member, VALID[1]).mean() for member in logits]
    interval = stats.ttest_1samp(singles, 0).confidence_interval()
    together = np.log(special.softmax(logits, -1).mean(0))
    assert (best.lr, best.members) == (0.05, 4)
    assert (best.test_loss_low, best.test_loss_high) == pytest.approx(interval, 1e-4)
    assert best.ensemble_test_loss == pytest.approx(
        toys.cross_entropy(together, VALID[1]).mean(), 1e-4
    )


def test_test_rows_never_change_the_ranking(run):
    summary = run.summary(test=(VALID[0], (VALID[1] + 1) % 3))
    assert summary.setting.tolist() == [1, 0]
    assert summary.test_loss[0] > summary.test_loss[1]


def test_folds_predict_every_row_and_count_as_one_seed():
    run = toys.fit(jreg.population([toys.SETTING], seeds=2, resample=jreg.KFold(3)))
    assert not np.isnan(run.predict_held_out()).any()
    by_seed = run.members.groupby("seed").valid_loss.mean()
    high = stats.ttest_1samp(by_seed, 0).confidence_interval().high
    assert run.summary(intervals="seeds").valid_loss_high[0] == pytest.approx(high)


def test_a_bag_that_lacks_a_class_still_gives_it_a_probability():
    y = np.where(held_out(0), 2, Y % 2)
    run = toys.fit(jreg.population([toys.SETTING], resample=jreg.Bootstrap()), y=y)
    assert (run.ensemble().predict(X)[:, 2] > 0).all()


def test_different_losses_are_ranked_by_a_metric_that_they_share():
    def recipe(h):
        model = models.MLP(hidden=(), outputs=3)
        return jreg.Recipe(model=model, loss=getattr(losses, h["loss"]), optimizer=optim.sgd(0.1))

    members = jreg.population(jreg.grid(loss=["cross_entropy", "hinge"]))
    assert toys.fit(members, recipe, valid=VALID).ranked_by == "valid_accuracy"


def test_a_run_can_start_another(run):
    members = jreg.population(toys.settings(lr=[0.0, 0.0]), seeds=4, resample=jreg.Bootstrap())
    assert_close(toys.fit(members, init=run).predict_members(X), run.predict_members(X))


def test_frames_work_and_later_changes_to_the_data_do_not_reach_the_run():
    members, x = jreg.population([toys.SETTING], resample=jreg.Bootstrap()), X.copy()
    run = toys.fit(members, x=x)
    x[:] = 0
    framed = toys.fit(members, x=pd.DataFrame(X.astype(float)), y=pd.Series(Y))
    np.testing.assert_array_equal(run.predict_held_out(), framed.predict_held_out())


def test_a_frames_columns_are_read_by_name_also_after_saving(tmp_path):
    frame, members = pd.DataFrame(X, columns=list("abcd")), jreg.population([toys.SETTING])
    shuffled = frame[list("dbca")].assign(label=Y)
    run = toys.fit(members, x=frame, valid=(shuffled, Y), out=tmp_path)
    plain, loaded = toys.fit(members, valid=(X, Y)), jreg.load(tmp_path, toys.mlp)
    assert run.members.equals(plain.members)
    for x in (shuffled, X):
        assert_close(loaded.predict_members(x), plain.predict_members(X))
    with pytest.raises(ValueError, match="x needs exactly one column named 'b'"):
        run.predict_members(shuffled.drop(columns="b"))


@pytest.mark.parametrize("x", [X[:, :3], X[0], X * np.nan, X[:0]])
def test_bad_rows_are_refused_in_prediction_too(run, x):
    with pytest.raises(ValueError, match=r"^x (has|is)"):
        run.ensemble().predict(x)


def test_each_members_scores_and_curves_match_its_predictions_and_history():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((400, 3), np.float32), rng.integers(2, size=400)

    def recipe(h):
        model, step = jreg.models.MLP(hidden=(), outputs=2), jreg.optim.sgd(h["lr"])
        penalties = [jreg.penalties.l2(1.0)]
        return jreg.Recipe(
            model=model, loss=jreg.losses.cross_entropy, optimizer=step, penalties=penalties
        )

    members = jreg.population(jreg.grid(lr=[0.1, 1e30]), seeds=2)
    run = jreg.fit(recipe, members, x[:100], y[:100], epochs=3, batch_size=20)
    outputs = run.predict_members(x[100:])
    accuracy = run.score_members(x[100:], y[100:])["test_accuracy"]
    np.testing.assert_allclose(accuracy[:2], (outputs[:2].argmax(2) == y[100:]).mean(1))
    assert accuracy[2:].isna().all()
    # A few rows have a program of their own.
    np.testing.assert_allclose(run.predict_members(x[100:105])[:2], outputs[:2, :5], atol=1e-6)
    curves = run.curves("train_loss", by="lr")
    assert curves[0.1].loc[1].tolist() == run.history.query("member == 1")["train_loss"].tolist()
    assert curves[1e30][3].isna().all()
