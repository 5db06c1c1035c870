import json
import shutil

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jreg
from jreg import losses, models, optim, storage
from tests import toys
from tests.toys import X, Y, assert_close

MEMBERS = jreg.population(toys.settings(lr=[0.01, 1e38]), seeds=2, resample=jreg.Bootstrap())


@pytest.fixture(scope="module")
def run():
    return toys.fit(MEMBERS, patience=2)


@pytest.fixture
def folder(run, tmp_path):
    run.save(tmp_path / "run")
    return tmp_path / "run"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_saved_run_opens_whole_and_saves_again(run, folder, tmp_path):
    loaded = jreg.load(folder, toys.mlp)
    for view in (lambda r: r.members, lambda r: r.history, lambda r: r.summary(test=toys.VALID)):
        pd.testing.assert_frame_equal(view(loaded), view(run))
    np.testing.assert_array_equal(loaded.predict_members(X), run.predict_members(X))
    np.testing.assert_array_equal(loaded.predict_held_out(), run.predict_held_out())
    loaded.save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)
    assert pd.read_csv(folder / "members.csv").status.tolist() == run.members.status.tolist()


def test_the_training_rows_can_be_given_again(run, folder):
    with pytest.raises(ValueError, match="needs the training rows"):
        jreg.load(folder, toys.mlp).score_held_out()
    with pytest.raises(ValueError, match="not the rows"):
        jreg.load(folder, toys.mlp, data=(X[::-1], Y[::-1]))
    assert jreg.load(folder, toys.mlp, data=(X, Y)).score_held_out() == run.score_held_out()


@pytest.mark.parametrize(
    "model", [toys.Normalized(), nn.Dense(3, param_dtype=jnp.bfloat16)], ids=["state", "bfloat16"]
)
def test_collections_and_half_precision_survive(model, tmp_path):
    def recipe(h):
        return jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optim.adam(0.1))

    run = toys.fit(jreg.population(), recipe, out=tmp_path)
    assert_close(jreg.load(tmp_path, recipe).variables(0), run.variables(0), 0)


def test_a_users_recipe_is_asked_for_and_checked_leaf_by_leaf(folder):
    def wider(h):
        model = models.MLP(hidden=(9,), outputs=3)
        return jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optim.sgd(0.1))

    with pytest.raises(ValueError, match="give it again"):
        jreg.load(folder)
    with pytest.raises(ValueError, match=r"params/Dense_0/bias is float32\[8\].*float32\[9\]"):
        jreg.load(folder, wider)


@pytest.mark.parametrize("name", [storage.MANIFEST, storage.WEIGHTS, storage.RECORDS])
def test_a_damaged_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        jreg.load(folder, toys.mlp)
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        jreg.load(folder, toys.mlp)


def test_a_later_format_asks_for_an_upgrade(folder):
    (folder / storage.MANIFEST).write_text(json.dumps({"format": 99}))
    with pytest.raises(ValueError, match="has format 99"):
        jreg.load(folder, toys.mlp)


def test_the_same_call_returns_its_run_and_no_other_call_overwrites_it(run, tmp_path):
    first, calls = toys.fit(MEMBERS, out=tmp_path), []
    saved = contents(tmp_path)
    again = toys.fit(MEMBERS, out=tmp_path, progress=lambda *call: calls.append(call))
    assert not calls
    assert again.members.equals(first.members)
    changes = [
        {"epochs": 4},
        {"x": X + 1},
        {"recipe": lambda h: toys.mlp(h | {"lr": h["lr"] / 2})},
        {"members": jreg.population([toys.SETTING])},
    ]
    for change in changes:
        with pytest.raises(FileExistsError, match="holds another run"):
            toys.fit(**{"members": MEMBERS} | change, out=tmp_path)
    with pytest.raises(FileExistsError, match="holds another run"):
        run.save(tmp_path)
    assert contents(tmp_path) == saved


def test_a_folder_with_other_files_is_left_alone(run, tmp_path):
    (tmp_path / "members.csv").write_text("mine")
    with pytest.raises(FileExistsError, match="not an empty folder"):
        run.save(tmp_path)
    assert contents(tmp_path) == {"members.csv": b"mine"}


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    toys.fit(jreg.population([toys.SETTING | {"note": "=1+1"}]), out=tmp_path)
    assert pd.read_csv(tmp_path / "members.csv").note[0] == "'=1+1"
    assert jreg.load(tmp_path, toys.mlp).members.note[0] == "=1+1"


@pytest.mark.parametrize("version", range(1, storage.FORMAT + 1))
def test_every_released_format_still_opens(version, tmp_path):
    """Each folder was written by `jreg run`, from the config in its manifest. Never rewrite one."""
    saved = toys.ROOT / "tests" / "runs" / f"format-{version}"
    run = jreg.load(shutil.copytree(saved / "run", tmp_path / "run"))
    expected = np.load(saved / "expected.npz")
    assert_close(run.predict_members(expected["x"]), expected["outputs"], 1e-3)
    np.testing.assert_array_equal(run.predict_held_out(), expected["held_out"])
    for name, table in [("members", run.members), ("history", run.history)]:
        assert_close(
            table.valid_loss.values, pd.read_csv(saved / f"run/{name}.csv").valid_loss.values
        )


def test_a_search_of_format_2_opens_with_its_snapshots_and_its_report():
    saved = toys.ROOT / "tests" / "runs" / "format-2"
    run, expected = jreg.load(saved / "run"), np.load(saved / "expected.npz")
    assert_close(run.ensemble(snapshots=True).predict(expected["x"]), expected["snapshots"], 1e-3)
    assert jreg.search.Search(run).trials.pruned.sum() == 2
    summary = jreg.report.saved_summary(saved / "run")
    assert_close(summary.test_loss.values, expected["test_loss"])
