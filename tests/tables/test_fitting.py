"""Tables from end to end. Most tests use one table, so that they share its compiled programs."""

import itertools
import json
import pickle
import shutil
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import base, metrics, model_selection, pipeline, preprocessing

import jreg
from jreg import tabular
from jreg.estimators import Classifier, Regressor
from jreg.reading import tables
from jreg.tabular import fitting, planning, training
from tests.tables.samples import prepared, shop
from tests.toys import ROOT

TRAIN, TEST = shop(1000), shop(4000, seed=1)
BOTH = ["spend", "mood"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model of an amount and a class, with the defaults."""
    out = tmp_path_factory.mktemp("table") / "run"
    tabular.fit(TRAIN.rename(columns={"delta": "<i>delta</i>"}), BOTH, keep="order_id", out=out)
    return out


@pytest.fixture(scope="module")
def model(folder):
    return tabular.load(folder)


def renamed(table):
    return table.rename(columns={"delta": "<i>delta</i>"})


def test_it_comes_near_the_best_that_is_possible_with_honest_uncertainty(model):
    found, noise = model.predict(renamed(TEST)), 1 + TEST.price / 500
    rmse = metrics.root_mean_squared_error(TEST.spend, found.spend_prediction)
    assert rmse < 1.12 * np.sqrt(np.mean(noise**2))
    chance = 1 / (1 + np.exp(-2 * TEST.delta))
    assert abs(found["mood_p_=happy"] - chance).mean() < 0.06
    for level in (0.5, 0.9):
        found = model.predict(renamed(TEST), level=level)
        inside = TEST.spend.between(found.spend_lower, found.spend_upper)
        assert inside.mean() == pytest.approx(level, abs=0.03)
    width = found.spend_upper - found.spend_lower
    assert width[noise > 9].mean() > 1.25 * width[noise < 3].mean()

    scores = model.evaluate(renamed(TEST))
    assert scores.loc["spend", ["rmse", "coverage"]].tolist() == pytest.approx(
        [rmse, inside.mean()]
    )
    assert scores.accuracy["mood"] == pytest.approx((found.mood_prediction == TEST.mood).mean())


def test_a_row_is_predicted_alike_alone_in_any_block_and_after_pickling(model, monkeypatch):
    table = renamed(TEST[:300])
    whole = model.predict(table)
    pd.testing.assert_frame_equal(
        pickle.loads(pickle.dumps(model)).predict(table[7:17]), whole[7:17]
    )
    monkeypatch.setattr(tables, "_BLOCK_ROWS", 128)
    assert list(map(len, model.stream(table))) == [128, 128, 44]
    pd.testing.assert_frame_equal(model.predict(pl.from_pandas(table)), whole)


def test_the_report_has_baselines_and_importances_and_no_markup_from_the_data(folder, command):
    spend, mood = json.loads((folder / "table.json").read_text())["findings"]["targets"]
    assert set(list(spend["importance"])[:3]) == {"price", "city", "remark"}
    assert next(iter(mood["importance"])) == "<i>delta</i>"
    assert spend["scores"]["constant"]["rmse"] == pytest.approx(TRAIN.spend.std(), rel=0.01)
    assert spend["scores"]["linear"]["r2"] > 0.85 and spend["scores"]["jreg"]["r2"] > 0.85
    page = (folder / "report.html").read_text("utf-8")
    assert "&lt;i&gt;delta" in page and "&lt;b&gt;sad" in page
    assert "<i>" not in page and "<b>" not in page and page.count("<svg") == 2
    command("report", folder, "--out", "again.html")
    assert Path("again.html").read_text("utf-8") == page
    assert len(jreg.load(folder).members) == 20


def test_the_commands_fit_predict_and_evaluate(command, brief):
    table = TRAIN.astype({"spend": object})
    table.loc[:2, "spend"] = "n/a"
    table.to_csv("train.csv", sep=";", decimal=",", index=False)
    printed = command("fit", "train.csv", "--target", "Spend", "--target", "mood", "--out", "run")
    kinds = dict(line.split()[:2] for line in printed.splitlines()[2:13])
    assert list(kinds.values()) == [
        *("identifier", "category", "number", "number", "number", "boolean", "date", "text"),
        *("constant", "target", "target"),
    ]
    assert "Rows with no target, left out: 3." in printed and "linear" in printed

    later = TEST[:20].assign(city=["Oslo"] * 3 + ["Paris"] * 17, extra="@SUM(A1)")
    later.to_excel("later.xlsx", index=False)
    printed = command(
        "predict", "run", "later.xlsx", "--keep", "ORDER_ID", "--keep", "extra", "--out", "p.csv"
    )
    assert "Wrote 20 predictions" in printed and "3 in 'city'" in printed
    written = pd.read_csv("p.csv", dtype={"ORDER_ID": str})
    assert list(written) == [
        *("ORDER_ID", "extra", "spend_prediction", "spend_lower", "spend_upper"),
        *("mood_prediction", "mood_p_<b>sad</b>", "mood_p_=happy"),
    ]
    assert written.ORDER_ID.equals(later.order_id) and set(written.extra) == {"'@SUM(A1)"}
    assert set(written.mood_prediction) == {"'=happy", "<b>sad</b>"}
    TEST[:50].to_csv("test.csv", index=False)
    assert "coverage" in command("evaluate", "run", "test.csv")

    before = Path("p.csv").read_bytes()
    TEST.assign(mood=TEST.mood + ".").to_csv("stops.csv", index=False)
    TEST.drop(columns="price").to_csv("short.csv", index=False)
    for arguments, message in [
        ("evaluate run stops.csv", r"not trained on: '<b>sad</b>\.', '=happy\.'"),
        ("predict run short.csv --out p.csv", "no column 'price'"),
        ("predict run test.csv --out test.csv", "is the input"),
        ("predict run test.csv --level 90", "level must be from"),
        ("predict run test.csv --vote", "not for a table's model"),
        ("fit train.csv --target spend --out run", "holds another run"),
        ("fit train.csv --target spend --read price --out new", "looks like COLUMN=category"),
        ("fit absent.csv --target spend --out new", "absent.csv: No such file"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command(*arguments.split())
    assert Path("p.csv").read_bytes() == before and not Path("new").exists()


@pytest.mark.filterwarnings("ignore:.* is determined by")
def test_weights_steer_the_fit_and_groups_keep_its_scores_honest(brief):
    heavy = np.arange(1000) % 2 == 0
    table = TRAIN.assign(spend=TRAIN.spend + 100 * heavy, w=np.where(heavy, 9, 1))
    shift = tabular.fit(table, BOTH, weight="w", report=False).predict(TEST).spend_prediction
    assert np.mean(shift - TEST.spend) == pytest.approx(90, abs=5)

    # Each customer's orders are copies, and their spend is noise.
    copies = TRAIN[:100].assign(spend=TEST.spend[:100], customer=range(100))
    copies = pd.concat([copies] * 10, ignore_index=True)
    r2 = [
        tabular.fit(copies, BOTH, **options).findings["targets"][0]["scores"]["jreg"]["r2"]
        for options in ({"drop": "customer"}, {"group": "customer"})
    ]
    assert r2[0] > 0.3 and r2[1] < 0.1


def test_in_time_the_latest_rows_are_held_out_and_then_trained_on(brief):
    late = TRAIN.day >= TRAIN.day.quantile(0.8, "higher")
    model = tabular.fit(TRAIN.assign(spend=TRAIN.spend + 30 * late), BOTH, time="day")
    found = model.findings
    assert (
        found["held_out_rows"] == late.sum() and found["targets"][0]["scores"]["jreg"]["rmse"] > 25
    )
    newest = TEST[TEST.day > TEST.day.quantile(0.9)]
    assert np.mean(model.predict(newest).spend_prediction - newest.spend) > 15


def test_a_time_budget_scales_the_work(brief, monkeypatch):
    """With a clock that moves a second each time that it is read."""
    for module in (fitting, training):
        monkeypatch.setattr(module, "now", itertools.count().__next__)
    short, long = (
        tabular.fit(TRAIN, BOTH, time_budget=seconds, report=False).run for seconds in (2, 90)
    )
    assert len(short) == 5 < len(long) and len(short.history) < len(long.history) / 10
    schema = prepared(TRAIN).schema
    assert planning.rows_for(schema, 10) < 10**6 < planning.rows_for(schema, 1000)


def test_the_estimators_work_with_scikit_learn(brief, tmp_path):
    x, labels = TRAIN[["delta", "price"]], np.where(TRAIN.mood == "=happy", 7, 3)
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), base.clone(Classifier()))
    assert model_selection.cross_val_score(steps, x[:200], labels[:200], cv=2).min() > 0.6

    y = TRAIN.mood.where(TRAIN.index > 0).replace({"=happy": "NA", "<b>sad</b>": " no "})[:100]
    with pytest.warns(jreg.Notice, match="no target, left out: 1"):
        fitted = Classifier().fit(pl.from_pandas(x[:100]), y)
    joblib.dump(fitted, tmp_path / "model")
    again = joblib.load(tmp_path / "model")
    assert list(again.classes_) == [" no ", "NA"] == sorted(set(again.predict(TEST)))
    np.testing.assert_array_equal(
        again.predict_proba(TRAIN), fitted.predict_proba(TRAIN[x.columns[::-1]])
    )

    ends = Regressor().fit(x[:100], TRAIN.spend[:100]).predict_interval(TEST, 0.8)
    assert np.mean((ends[:, 0] <= TEST.spend) & (TEST.spend <= ends[:, 1])) == pytest.approx(
        0.8, abs=0.1
    )


def test_a_released_model_still_opens(tmp_path):
    """It was fitted to `samples.shop(300)` and sellers, with small networks. Never rewrite it."""
    saved = ROOT / "tests" / "runs" / "table-1"
    model = tabular.load(shutil.copytree(saved / "run", tmp_path / "run"))
    expected = pd.read_csv(saved / "expected.csv")
    pd.testing.assert_frame_equal(
        model.predict(saved / "rows.csv"), expected, check_dtype=False, rtol=1e-3
    )
    assert "Permutation importance" in model.report(tmp_path / "report.html").read_text("utf-8")
    (tmp_path / "run" / "table.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="has format 2, but this jreg reads 1"):
        tabular.load(tmp_path / "run")
