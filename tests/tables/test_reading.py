"""Files as people save them give the rows of a clean one, or an error that names the cause."""

import gzip
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jreg
from jreg.reading import dates, numbers, tables
from jreg.reading.blocks import Style
from tests.tables.samples import block, prepared, shop

TABLE = shop(150).replace("=happy", "happy")  # a workbook would hold that as a formula
CLEAN = prepared(TABLE)
TEXT = TABLE.to_csv(index=False)
HEADER, FIRST, REST = TEXT.split("\n", 2)


def csv(table=TABLE, **options):
    return table.to_csv(index=False, **options)


FILES = {
    "clean": TEXT,
    "tabs": csv(sep="\t"),
    "semicolons and decimal commas": csv(sep=";", decimal=","),
    "quoted decimal commas": csv(decimal=","),
    "thousands": csv(TABLE.assign(price=TABLE.price.map("${:,.2f}".format))),
    "percentages": csv(TABLE.assign(delta=TABLE.delta.map("{:.0%}".format))),
    "byte-order mark": "\ufeff" + TEXT,
    "UTF-16": TEXT.encode("utf-16"),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "title": "Orders; and their spend,,,\n\n" + TEXT,
    "notes that name the target": "Target,spend\nsep=,\n" + TEXT,
    "empty rows": f"{HEADER}\n\n{FIRST}\n  \n,,,,,,,,,,\n{REST}\n\n",
    "spaces": csv(quoting=1).replace('","', ' ", "'),
    "trailing separators": TEXT.replace("\n", ",\n").replace(",\n", "\n", 1),
    "other case": csv(TABLE.rename(columns=lambda name: name.replace("_", " ").title() + " ")),
    "other order": csv(TABLE[TABLE.columns[::-1]]),
    "day first": csv(date_format="%d/%m/%Y"),
    "month first": csv(date_format="%m/%d/%y"),
    "month names": csv(date_format="%d %b %Y"),
    "missing values": csv(na_rep="#N/A"),
    "missing as None": csv(na_rep="None"),
    "other booleans": TEXT.replace(",yes,", ",TRUE,").replace(",no,", ",FALSE,"),
    "separate accents": unicodedata.normalize("NFD", TEXT),
    "one value's case": TEXT.replace("Paris", "PARIS", 1),
}


def saved(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def assert_same(table, **style):
    found = prepared(table, style=style)
    np.testing.assert_array_equal(found.x, CLEAN.x)
    np.testing.assert_array_equal(found.y, CLEAN.y)
    x, unseen = CLEAN.schema.inputs(tables.whole(table, CLEAN.schema.names, Style(**style)))
    np.testing.assert_array_equal(x, CLEAN.x)
    assert not unseen


@pytest.mark.parametrize("form", FILES)
def test_a_file_as_it_is_saved_reads_as_the_frame_does(form, tmp_path):
    assert_same(saved(tmp_path, FILES[form]))


def test_other_formats_read_as_the_frame_does(tmp_path):
    TABLE.to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Read me": ["spend is in euros"]}).to_excel(book, sheet_name="Notes")
        TABLE.to_excel(book, sheet_name="Orders", index=False, startrow=2, startcol=1)
    zipped = saved(tmp_path, gzip.compress(TEXT.encode()), "t.csv.gz")
    for table in (tmp_path / "t.parquet", tmp_path / "t.xlsx", zipped, pl.from_pandas(TABLE)):
        assert_same(table)
    assert_same(TABLE.convert_dtypes())
    assert_same(TABLE.astype(object))
    assert_same(saved(tmp_path, TEXT.encode("cp1252")), encoding="windows-1252")


def test_a_row_of_totals_is_left_out_and_said_to_be(tmp_path):
    with pytest.warns(jreg.Notice, match="line 152 holds totals"):
        assert_same(saved(tmp_path, TEXT + "Total,,9,9,9,,,,,9,\n"))


def test_a_file_comes_in_bounded_blocks_that_join_up(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_ROWS", 64)
    TABLE.to_parquet(tmp_path / "t.parquet")
    for table in (saved(tmp_path, FILES["semicolons and decimal commas"]), tmp_path / "t.parquet"):
        assert list(map(len, tables.blocks(table, ["spend"], Style()))) == [64, 64, 22]
        assert_same(table)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        (HEADER, "a header, but no rows"),
        (TEXT.replace("spend", "spent"), "no column 'spend': did you mean 'spent'"),
        (TEXT.replace("delta", "price"), "more than one column is named 'price'"),
        (TEXT.encode("cp1252"), "not utf-8 text.*--encoding"),
        (f"{HEADER}\n{FIRST},9\n{REST}", "line 2 has 12 cells, but the header in line 1 has 11"),
        (f"{HEADER}\n{FIRST[7:]}\n{REST}", "line 2 has 10 cells"),
        (f'{HEADER}\n"{FIRST}\n{REST}', "a quote at line 2 is never closed"),
        (
            TEXT.replace(f",{TABLE.price[3]},", ",12o.5,"),
            "'price' has '12o.5' in line 5.*not a num",
        ),
        (TEXT.replace(f",{TABLE.price[3]},", ",inf,"), "'price' has 'inf' in line 5"),
        (TEXT.replace(f",{TABLE.spend[3]},", ",7O,"), "'spend' has '7O' in line 5"),
        (TEXT.replace(f"{TABLE.day[0]:%F}", "2023-02-30"), "'2023-02-30' in line 2.*not a date"),
        ("a;spend\n" + "1,234;5\n2,345;6\n" * 9, "decimals or thousands: give --decimal"),
        ("a,spend\n" + "01/02/2024,5\n03/02/2024,6\n" * 9, "day or the month.*--dates"),
        ("a,spend\n" + "13/02/2024,5\n02/13/2024,6\n" * 9, "'02/13/2024' in line 3.*not day-first"),
        ("spend," + ",".join(map("c{}".format, range(5000))), "5,001 columns is past the limit"),
    ],
    ids=range(16),
)
def test_a_file_that_cannot_be_read_safely_is_refused_with_the_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        prepared(saved(tmp_path, content))


def test_damaged_and_ambiguous_workbooks_are_refused(tmp_path):
    for name in ("t.xlsx", "t.parquet"):
        with pytest.raises(ValueError, match="cannot be read as"):
            prepared(saved(tmp_path, TEXT, name))
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        TABLE.head().to_excel(book, sheet_name="May", index=False)
        TABLE.to_excel(book, sheet_name="June", index=False)
    with pytest.raises(ValueError, match="'May', 'June' could each be the table: give --sheet"):
        prepared(tmp_path / "two.xlsx")
    assert_same(tmp_path / "two.xlsx", sheet="June")


def test_numbers_in_every_spelling():
    spellings = {
        "1,234.5": 1234.5,
        "1.234,5": 1234.5,
        "1\u00a0234\u00a0567,5": 1234567.5,
        "12,34,567": 1234567,
        "(12.5)": -12.5,
        "12.5-": -12.5,
        "−3": -3,
        "-€4": -4,
        "12.5 %": 0.125,
        "1e-3": 0.001,
        "１２": 12,
        "13:30": 13.5,
        "TRUE": 1,
        "n/a": np.nan,
    }
    np.testing.assert_array_equal(
        numbers.read(block(a=list(spellings)), "a"), list(spellings.values())
    )
    wrong = numbers.attempt(
        block(a=["1.2.3", "1 2", "12,3456.7", "--4", "0x1F", "1_000"]), "a"
    ).wrong
    assert wrong.all()


def test_dates_in_every_spelling():
    spellings = "2024-03-01 18:00", "2024-03-01T23:30:00+05:30", "1 March 2024 18:00"
    spellings += "Mar 1, 2024 6:00 PM", "01.03.2024 18:00", "2024/03/01 18:00:00"
    expected = (pd.Timestamp("2024-03-01 18:00") - pd.Timestamp(0)) / pd.Timedelta(days=1)
    np.testing.assert_allclose(dates.read(block(a=spellings), "a").days, expected, rtol=1e-12)


def test_the_schema_settles_what_a_short_later_file_cannot_show(tmp_path):
    schema = prepared(saved(tmp_path, FILES["day first"])).schema
    unclear = np.flatnonzero(TABLE.day.dt.day <= 12)[:5]
    later = saved(tmp_path, csv(TABLE.iloc[unclear], date_format="%d/%m/%Y"))
    x, _ = schema.inputs(tables.whole(later, schema.names, Style()))
    np.testing.assert_array_equal(x, CLEAN.x[unclear])

    schema = prepared(TABLE[["spend"]].assign(a=TABLE.price.map("{} kg".format))).schema

    def later_row(cell):
        return schema.inputs(tables.whole(saved(tmp_path, f"a;b\n{cell};x"), ["a"], Style()))[0]

    np.testing.assert_array_equal(later_row("1.234"), later_row("1.2340 kg"))
    for cell, message in [("1,234", "give --decimal"), ("5 lb", "not a number")]:
        with pytest.raises(ValueError, match=message):
            later_row(cell)
