"""What each column is taken for, and how the saved schema reads later rows."""

import json

import numpy as np
import pandas as pd
import pytest

from jreg.columns import inference, targets
from jreg.columns.features import Scale
from jreg.columns.schema import Schema
from jreg.reading import tables
from jreg.reading.blocks import Style
from jreg.tabular.folds import TRAINS, UNUSED, Folds
from tests.tables.samples import block, prepared, shop

RANDOM = np.random.default_rng(0)
COUNT = np.arange(200)


def inputs(schema, table):
    return schema.inputs(tables.of_frame(table, Style()))


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("a", RANDOM.normal(size=200), "number"),
        ("year", 1800 + COUNT, "number"),
        ("x0", COUNT, "number"),
        ("acid", RANDOM.permutation(5000)[:200], "number"),
        ("instant", 1 + COUNT, "identifier"),
        ("PassengerId", RANDOM.permutation(5000)[:200], "identifier"),
        ("a", [f"k{n}" for n in COUNT], "identifier"),
        ("store_id", COUNT % 20, "category"),
        ("a", ["020", "120", "060", "190"] * 50, "category"),
        ("a", [f"{n / 4} kg" for n in COUNT], "number"),
        ("doors", ["2", "3", "4", "5more"] * 50, "category"),
        ("a", ["F", "T", "N", "F"] * 50, "category"),
        ("a", ["Y", "no", "", "Yes"] * 50, "boolean"),
        ("a", COUNT % 2 == 0, "boolean"),
        ("a", [f"item {n} is here" for n in COUNT], "text"),
        ("a", [f"2020-{n % 12 + 1:02d}" for n in COUNT], "date"),
        ("start_date", 20200101 + COUNT % 28, "date"),
        ("a", [7.5] * 200, "constant"),
        ("a", ["", "NA"] * 100, "empty"),
    ],
)
def test_each_kind_of_column_is_recognised(name, values, kind):
    assert inference.infer(block(**{name: values}), name).kind == kind


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (["a", "b"] * 50, "classification"),
        ([0.5, 1.5] * 50, "classification"),
        (np.repeat([1, 2, 3, 5, 6, 7], [70, 76, 17, 13, 9, 29]), "classification"),
        (COUNT % 10, "classification"),
        (np.repeat(range(3, 10), [20, 163, 1457, 2198, 880, 175, 5]), "regression"),
        (COUNT % 40, "regression"),
        (RANDOM.normal(size=50), "regression"),
    ],
)
def test_the_task_is_recognised(values, task):
    assert targets.task_of(block(y=values), "y") == task


def test_labels_stay_as_they_were_written():
    table = pd.DataFrame(
        {"a": COUNT % 7, "y": ["None", "007", "Yes", "Yes", "yes", "-", "", "NA"] * 25}
    )
    found = prepared(table, "y")
    assert found.schema.targets[0].labels == ["007", "-", "None", "Yes"]
    assert found.notes[0] == "Rows with no target, left out: 50."
    gaps = prepared(table.assign(y=[1, 2, 10, np.nan] * 50), "y")
    assert gaps.schema.targets[0].labels == ["1", "2", "10"]


def test_scaling_survives_tiny_huge_and_wild_values():
    for unit in (1e-20, 1.0, 1e30):
        values = unit * np.array([1.0, 2, 3])
        ((rank, scaled),) = Scale.of(values).slots(values).amounts
        np.testing.assert_allclose(rank, [0, 0.5, 1])
        np.testing.assert_allclose(scaled, np.array([-1, 0, 1]) * 1.35 / np.hypot(1, 1.35 / 4))
    wild = np.append(RANDOM.normal(size=2000), 1e12)
    ((_, scaled),) = Scale.of(wild).slots(wild).amounts
    assert 0.85 < scaled[:-1].std() < 1.05 and scaled[-1] <= 4


def test_later_rows_are_read_by_the_saved_schema_alone():
    table = shop().assign(
        code=RANDOM.choice(["020", "120", "None", "X1"], 400),
        size=RANDOM.choice([1, 2, 3, np.nan], 400),
    )
    table["seller"] = [f"s{n % 70}" for n in range(400)]
    found = prepared(table)
    schema = Schema.restored(json.loads(json.dumps(found.schema.stored())))
    assert schema == found.schema and len(schema.layout.bags) == 2
    rows = np.flatnonzero(table.code.isin(["020", "None"]) & table["size"].notna())[:10]
    later = table.iloc[rows].drop(columns=["order_id", "currency", "spend"]).assign(extra=1)
    later = later.assign(
        code=pd.to_numeric(later.code, errors="coerce"), size=later["size"].astype(int)
    )
    x, unseen = inputs(schema, later[later.columns[::-1]])
    np.testing.assert_array_equal(x, found.x[rows])
    assert not unseen
    assert inputs(schema, later.assign(city="Oslo", seller=["s1", "new"] * 5))[1] == {
        "city": 10,
        "seller": 5,
    }
    for gap in (None, np.nan, ""):  # a row with nothing in it
        x, unseen = inputs(schema, pd.DataFrame(gap, [0], later.columns))
        assert np.isfinite(x).all() and not unseen
    with pytest.raises(ValueError, match="no column 'price'"):
        inputs(schema, later.drop(columns="price"))
    with pytest.raises(ValueError, match="could each be the column 'price'"):
        inputs(schema, later.rename(columns={"price": "Price", "extra": "PRICE"}))


def test_a_user_can_overrule_the_reading():
    table = shop().astype({"price": str})
    table.loc[3, "price"], table.loc[4, "delta"] = "ask", -999
    found = prepared(table, read={"DELTA": "category"}, style={"missing": ["ask", "-999"]})
    assert found.schema.columns.loc[["price", "delta"], ["read_as", "missing"]].values.tolist() == [
        ["number", 1],
        ["category", 1],
    ]


@pytest.mark.parametrize(
    ("target", "named"),
    [
        (lambda t: t.price + 1000 * t.delta, "'delta', 'price'"),
        (lambda t: t.price * t.spend, "'price', 'spend'"),
        (lambda t: np.where(t.price > 900, "dear", "cheap"), "'price'"),
        (lambda t: t.city.str[0], "'city'"),
        (lambda t: t.price + RANDOM.normal(0, 100, len(t)), None),
        (lambda t: np.arange(len(t)) < 3, None),
    ],
)
def test_columns_that_determine_the_target_are_named(target, named):
    notes = prepared(shop().assign(y=target), "y").notes
    assert [note.split(".")[0] for note in notes] == [f"'y' is determined by {named}"] * bool(named)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"spend": "same"}, {}, "only one class, 'same'"),
        ({"spend": np.nan}, {}, "has 0 samples"),
        ({"spend": lambda t: t.price.map("{} kg".format)}, {}, "hardly any value repeats"),
        ({}, {"target": "day"}, "holds dates"),
        ({}, {"target": "city", "task": "regression"}, "'city' has .* not a number"),
        ({}, {"drop": ["Spend"]}, "target 'spend' is named twice"),
        ({}, {"weight": ["delta"]}, "a weight is a number from 0 up"),
        ({}, {"group": ["weight_kg"]}, "each row needs a group"),
        ({}, {"time": ["weight_kg"]}, "each row needs a time"),
        ({}, {"read": {"city": "place"}}, "one of number, date, category, boolean, text"),
        ({}, {"target": "order_id"}, "1,100 classes, which is past the limit of 1,000"),
    ],
)
def test_a_table_that_cannot_train_is_refused_with_the_cause(change, options, message):
    with pytest.raises(ValueError, match=message):
        prepared(shop(1100).assign(**change), **options)


def test_folds_balance_rare_classes_and_keep_groups_and_time_apart():
    table = shop().assign(y=["rare"] * 5 + ["usual"] * 395, shop=np.arange(400) % 23)
    assert sorted(Folds.of(prepared(table, "y"), 5, 0).of_row[:5]) == [0, 1, 2, 3, 4]
    fold = Folds.of(prepared(table, group=["shop"]), 5, 0).of_row
    assert set(table.assign(fold=fold).groupby("shop").fold.nunique()) == {1} and fold.max() == 4
    for groups in ([], ["shop"]):
        fold = Folds.of(prepared(table, time=["day"], group=groups), 5, 0).of_row
        assert table.day[fold == TRAINS].max() < table.day[fold == 0].min()
        assert (fold == UNUSED).any() == bool(groups)
    assert not set(table.shop[fold == TRAINS]) & set(table.shop[fold == 0])
