"""Every study runs at a tiny size, and finds what theory or common sense says that it must."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jreg import studies
from jreg.reproducing import Writeup, read_images

ERROR = "Test error, %"


@pytest.fixture
def reproduce(command):
    """Gives each table's means, by its title."""

    def run(name, data="digits", **size):
        sizes = [part for pair in size.items() for part in ("--set", "{}={}".format(*pair))]
        printed = command("reproduce", name, "--data", data, "--out", "out", *sizes)
        assert "95% interval" in printed and Path("out/figure.png").stat().st_size > 10_000
        table = pd.read_csv("out/results.csv", index_col=["table", "method"])
        assert table["ours"].notna().all()
        return table["ours"]

    return run


def test_with_no_name_the_studies_are_listed(command):
    listed = [line.split()[0] for line in command("reproduce").splitlines()]
    files = {path.stem for path in Path(studies.__file__).parent.glob("[!_]*.py")}
    assert {name.replace("-", "_") for name in listed} == files and len(listed) == 10


def test_regularisers(reproduce):
    found = reproduce("regularisers", hidden=[64], epochs=10, seeds=2)[ERROR]
    assert len(found) == 7 and (found < 15).all()


def test_subnetworks(reproduce):
    found = reproduce("subnetworks", hidden=[32], seeds=2, bags=2)[ERROR]
    assert abs(found["50 sampled"] - found["weight scaling"]) < 2
    assert found["1 sampled"] > found["weight scaling"] + 10


@pytest.mark.slow
def test_optimisers(reproduce):
    found = reproduce("optimisers", width=16, epochs=5, trials=2, seeds=2)
    steps = found["Steps to a millionth of the ravine's height"]
    assert steps["sgd"] == pytest.approx(173, rel=0.3)
    assert steps["momentum"] == pytest.approx(24, rel=0.3)
    assert len(found[ERROR]) == 11 and found[ERROR]["lbfgs"] < 10


def test_search(reproduce):
    found = reproduce("search", repeats=2)[ERROR]
    assert found["random, 16 trials"] < 20 and found["Bayesian, 16 trials"] < 20


def test_early_stopping(reproduce):
    found = reproduce("early-stopping", width=32, epochs=30, seeds=2)
    products = found["λ × rate × steps"]
    assert products.iloc[0] == pytest.approx(1, abs=0.03) and products.between(0.5, 1.03).all()
    assert (found[ERROR] < 15).all()


def test_ensembles(reproduce):
    found = reproduce("ensembles", width=32, epochs=12, size=3, repeats=2)
    assert (found[ERROR] < 15).all()
    assert found["Correlation of the members' errors, c/v"].between(0.3, 1).all()


def test_sharing(reproduce):
    found = reproduce("sharing", seeds=2, shift=1).unstack(0)
    assert (found.filter(like="trained on centred") > found.filter(like="shifted, %").values).all(
        axis=None
    )


@pytest.mark.slow
def test_sparse(reproduce):
    from PIL import Image

    stripes = 128 + 80 * np.sin(np.add.outer(np.arange(48), np.arange(48) / 2))
    Path("pictures").mkdir()
    Image.fromarray(stripes.astype(np.uint8)).save("pictures/Stripes.PNG")
    found = reproduce("sparse", "pictures", dictionaries=2, signals=8, trials=1, draws=1)
    codes = found["Codes of 10 atoms recovered, %"]
    assert codes["basis pursuit"] > codes["OMP"] > codes["matching pursuit"]
    assert (found["Atoms recovered, of 50"] >= 40).all()
    assert found["PSNR, dB"]["stripes, K-SVD"] > 20 * np.log10(255 / 20) + 6


@pytest.mark.slow
def test_adversarial(reproduce):
    found = reproduce("adversarial", epochs=15, seeds=2, attacked=100, restarts=1)
    fooled, fast = found["Error under FGSM at ε 0.25, %"], found["Error of Wong's fast training, %"]
    assert fooled["MLP"] > fooled["hardened MLP"] + 20 and fast["under PGD"] > fast["clean"]


@pytest.mark.slow
def test_tangents(reproduce):
    found = reproduce("tangents", hidden=[24], steps=150, draws=2)
    assert (found["Nearest neighbour's error, %"] < 4).all()
    assert found["Test error with 100 labels, %"]["plain"] < 25


def test_a_copy_of_a_script_runs_and_is_saved_with_its_results(command):
    script = """from jreg.reproducing import Writeup
QUICK, FULL = {"n": 1}, {"n": 5}
def study(source=None, *, n):
    found = Writeup("Mine.")
    found.add("Score", {"=a|b": [n, n + 2]}, {"=a|b": 7})
    return found
"""
    Path("mine.py").write_text(script)
    assert "6.00 ± 12.71" in command("reproduce", "mine.py", "--full")
    assert Path("runs/mine-1/mine.py").read_text() == script
    assert "'=a|b" in Path("runs/mine-1/results.csv").read_text()
    assert r"=a\|b" in Path("runs/mine-1/results.md").read_text()
    with pytest.raises(SystemExit, match="not an empty folder"):
        command("reproduce", "mine.py", "--out", "runs/mine-1")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["dropout"], "choose from regularisers"),
        (["search", "--set", "epoch=3"], "epochs"),
        (["search", "--set", "epochs=0.5"], "epochs must"),
        (["search", "--data", "wine"], "grey images"),
        (["sparse", "--data", "digits"], "PNG"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_nothing(command, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        command("reproduce", *arguments)
    assert not list(Path().glob("runs/*"))


def test_intervals_and_differences_are_scipys():
    a, b = np.random.default_rng(0).normal(size=(2, 6))
    found = Writeup("")
    found.add("Score", {"a": a, "b": b, "c": [*a[:5], np.nan]}, baseline="a")
    table = found.tables["Score"]
    interval = stats.ttest_1samp(b, 0).confidence_interval()
    np.testing.assert_allclose(table.loc["b", ["ours_low", "ours_high"]].astype(float), interval)
    paired = stats.ttest_rel(b, a).confidence_interval(1 - 0.05 / 2)
    np.testing.assert_allclose(table.loc["b", "ours_diff_high"], paired.high)
    assert table["diverged"].tolist() == [0, 0, 1]


def test_no_image_is_in_two_parts(tmp_path):
    x = np.arange(600.0)[:, None, None, None] * np.ones((2, 2, 1))
    np.savez(tmp_path / "rows.npz", x=x, y=np.arange(600) % 3 * 5 + 1)
    data = read_images(str(tmp_path / "rows.npz"), 300)
    seen = np.concatenate([part[0][:, 0, 0] for part in data[:3]])
    inner = seen[(seen > 0) & (seen < 1)]  # the rest may have been clipped
    assert len(set(inner)) == len(inner) > 470 and data.classes == 3
    assert [len(part[1]) for part in data[:3]] == [300, 60, 120] and data.test[1].max() == 2


def test_a_table_of_errors_per_row_covers_the_rows():
    rng = np.random.default_rng(0)
    a, b = (np.tile(100 * (rng.random(200) < 0.2), (5, 1)) for _ in range(2))  # no seed differs
    writeup = Writeup("")
    writeup.add("Error", {"a": a, "b": b}, baseline="a")
    table = writeup.tables["Error"]
    wilson = stats.binomtest(int(b[0].sum() / 100), 200).proportion_ci(method="wilson")
    np.testing.assert_allclose(table.loc["b", ["ours_low", "ours_high"]] / 100, wilson, atol=1e-3)
    paired = stats.ttest_rel(b[0], a[0]).confidence_interval()
    assert table.loc["b", "ours_diff_high"] == pytest.approx(paired.high)
    assert "over 5 seeds and 200 rows" in writeup.markdown()
