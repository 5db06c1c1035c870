"""Shards, waves, streamed data, half precision and estimates."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jreg
from jreg import capacity, parallel
from jreg.cli import caching
from jreg.data.encoding import Encoding
from jreg.training import plan, streaming, tracing
from tests import toys
from tests.sweeps.common import SETTINGS, assert_equal, sweep
from tests.toys import assert_close

CHOOSE = plan.choose
CONFIG = """
data.source = "iris"
recipe = { hidden = [4], lr = 0.05 }
sweep.dropout = [0.0, 0.2]
population.seeds = 2
fit.epochs = 3
"""


def test_shards_work_side_by_side_and_merge_to_the_one_process_run(tmp_path, trained):
    whole, epochs = sweep(), len(trained)
    members = jreg.population(SETTINGS, seeds=3, resample=jreg.Bootstrap())

    def shard(*part, **options):
        options |= {"epochs": 8, "patience": 2, "batch_size": 32, "out": tmp_path}
        return jreg.fit_shard(toys.mlp, members, toys.X, toys.Y, shard=part, **options)

    def meanwhile(done, total):
        if not done:
            assert shard(2, 3).shards == {"0/3": "not started", "1/3": "running", "2/3": "done"}
            for intrude in (lambda: shard(1, 3), lambda: shard(0, 2), lambda: sweep(out=tmp_path)):
                with pytest.raises(BlockingIOError, match="as shard 1 of 3"):
                    intrude()

    assert shard(1, 3, progress=meanwhile).ended == 4
    assert shard(3, 3).mergeable
    assert_equal(sweep(out=tmp_path), whole)
    assert len(trained) == 2 * epochs


def test_the_commands_estimate_shard_and_merge(command):
    Path("iris.toml").write_text(CONFIG)
    estimate = command("run", "iris.toml", "--dry-run")
    assert "Members: 4. Structures: 1. Compilations: 2." in estimate and "to train" in estimate
    assert not Path("runs").exists()
    command("run", "iris.toml", "--out", "parts", "--shard", "0/2")
    assert "Ended: 2." in command("status", "parts")
    with pytest.raises(SystemExit, match=r"not ready to merge.*Not started: 1/2"):
        command("merge", "parts")
    assert "jreg merge parts" in command("run", "iris.toml", "--out", "parts", "--shard", "1/2")
    assert "report.html" in command("merge", "parts")
    command("run", "iris.toml", "--out", "whole")
    assert_equal(jreg.load("parts"), jreg.load("whole"))
    assert "finished, with 4 members" in command("status", "parts")


def test_only_the_best_members_keep_their_weights_as_the_run_grows(tmp_path):
    whole = sweep()
    sweep(2, keep=2, out=tmp_path)
    sweep(keep=2, out=tmp_path, report={"test": toys.VALID})
    run, best = jreg.load(tmp_path, toys.mlp), whole.members.nsmallest(2, "valid_loss").index
    assert set(run.members.query("kept").index) == set(best) >= set(run.ensemble().members)
    assert run.history.equals(whole.history)
    assert_close(run.ensemble(best).predict(toys.X), whole.ensemble(best).predict(toys.X), 0)
    for use in (lambda: run.predict_members(toys.X), lambda: run.ensemble(range(6))):
        with pytest.raises(ValueError, match="did not keep"):
            use()


def test_streamed_rows_train_and_predict_as_loaded_ones_do(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", 50 * toys.X.astype(float))
    mapped = np.load(tmp_path / "x.npy", "r")

    def fit(x):
        return sweep(x=x, encoding=Encoding.learn(x, toys.Y, classify=True), epochs=3)

    whole, expected = fit(np.array(mapped)), np.array(mapped)
    monkeypatch.setattr(streaming, "MOST_LOADED", 0)
    monkeypatch.setattr(streaming, "_CHUNK", 64)
    run = fit(mapped)
    assert isinstance(run.source.train.x, streaming.Streamed)
    assert_close(run.predict_members(mapped), whole.predict_members(expected), 1e-4)
    np.testing.assert_allclose(run.predict_held_out(), whole.predict_held_out(), atol=1e-4)
    assert run.origin(mapped, toys.Y) == "training"
    with pytest.raises(ValueError, match="need a batch_size"):
        sweep(x=mapped, batch_size=None)
    np.load(tmp_path / "x.npy", "r+")[70, 1] = np.nan
    with pytest.raises(ValueError, match="NaN in row 70"):
        sweep(x=mapped)


def test_bfloat16_computes_in_half_precision_and_keeps_small_updates():
    def half(h):
        return dataclasses.replace(toys.mlp(h), precision="bfloat16")

    settings = toys.settings(lr=[1e-12, 1e-5, 0.02])  # the second step is below bfloat16's spacing
    run, full = (sweep(1, settings, recipe=recipe, patience=None) for recipe in (half, toys.mlp))
    assert 0 < abs(run.history.train_loss - full.history.train_loss).max() < 0.02

    def moved(run):
        first, second = (run.variables(m)["params"]["Dense_1"]["kernel"] for m in (0, 1))
        assert second.dtype == np.float32
        return float(abs(second - first).mean())

    assert moved(run) == pytest.approx(moved(full), 0.1)


def test_what_cannot_fit_is_refused_before_it_starts(tmp_path, monkeypatch, trained):
    monkeypatch.setattr(capacity, "memory", lambda: 20_000)
    with pytest.raises(MemoryError, match=r"at least .* of memory, but there are 0.02 MB: keep"):
        sweep(20, out=tmp_path / "run")
    assert not trained and not list(tmp_path.iterdir())
    assert len(sweep(20, keep=3)) == 40


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerators_plan_lowers_for_it(platform, monkeypatch):
    def export(function, *arguments, donate=(), **options):
        jitted = jax.jit(function, donate_argnums=donate)
        found.append(jax.export.export(jitted, platforms=[platform])(*tracing.shapes(arguments)))
        return tracing.Program(None)

    def recipe(h):
        model = jreg.models.CNN(channels=(2,), outputs=3, dropout=h["dropout"])
        return dataclasses.replace(toys.mlp(h), model=model, precision="bfloat16")

    found = []
    monkeypatch.setattr(plan, "choose", CHOOSE)
    monkeypatch.setattr(plan, "_ACCELERATOR_LAUNCH_ELEMENTS", 0)  # so that it has narrow tiles too
    monkeypatch.setattr(parallel, "on_cpu", lambda: False)
    monkeypatch.setattr(tracing, "lower", export)
    monkeypatch.setattr(tracing, "_cache", type(tracing._cache)())
    with pytest.raises(ZeroDivisionError):
        sweep(8, recipe=recipe, x=toys.X.reshape(-1, 2, 2), progress=lambda *_: 1 / 0)
    assert [program.out_avals[0].shape[0] for program in found] == [16, 4, 1, 16]
    assert all(program.platforms == (platform,) for program in found)


def test_the_cache_is_private_and_keyed_by_jaxlib(tmp_path, monkeypatch):
    settings = {}
    monkeypatch.setenv("JREG_CACHE", str(tmp_path))
    unset = SimpleNamespace(jax_compilation_cache_dir=None, update=settings.__setitem__)
    monkeypatch.setattr(caching, "jax", SimpleNamespace(config=unset))
    caching.keep_compilations()
    folder = Path(settings.pop("jax_compilation_cache_dir"))
    assert jax.lib.__version__ in folder.name and folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    caching.keep_compilations()
    assert "jax_compilation_cache_dir" not in settings
