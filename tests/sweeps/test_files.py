"""jreg deletes or overwrites only what it wrote, on any file system, and opens old checkpoints."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors

import jreg
from jreg import files, locking, losses, optim
from jreg.data import public
from jreg.search import log_uniform
from tests import toys
from tests.sweeps.common import assert_equal, contents, stopping_after, sweep
from tests.toys import ROOT, assert_close

FORMAT_3 = ROOT / "tests" / "runs" / "checkpoint-3"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, locks or signals")


def test_extending_a_run_keeps_every_file_of_the_user(tmp_path):
    sweep(1, out=tmp_path)
    names = (
        "report.html report.json .draft-notes checkpoint/model.msgpack checkpoint/best/index.json"
    )
    paths = [tmp_path / name for name in (*names.split(), "checkpoint/whole/mine.safetensors")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    with pytest.raises(KeyboardInterrupt):
        sweep(2, out=tmp_path, progress=stopping_after(3))
    with pytest.warns(jreg.Notice, match="was not written by jreg"):
        assert_equal(sweep(2, out=tmp_path, report={}), sweep(2))
    with pytest.raises(FileExistsError, match="was not written by jreg"):
        jreg.report.rebuild(tmp_path)
    assert all(path.read_text() == "mine" for path in paths)
    assert {p for p in tmp_path.glob("checkpoint/**/*") if p.is_file()} < set(paths)
    assert jreg.status(tmp_path).whole


def test_an_edited_table_stops_an_extension_before_it_trains(tmp_path, trained):
    sweep(1, out=tmp_path)
    (tmp_path / "members.csv").write_text("my notes")
    before, epoch_count = contents(tmp_path), len(trained)
    with pytest.raises(FileExistsError, match=r"members\.csv is not as jreg wrote it"):
        sweep(2, out=tmp_path)
    assert contents(tmp_path) == before and len(trained) == epoch_count
    assert len(sweep(1, out=tmp_path)) == 2


@posix_only
def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path):
    sweep(1, out=tmp_path / "run")
    private = [*(tmp_path / "run").iterdir(), tmp_path / "target"]
    (tmp_path / "target").touch()
    (tmp_path / "link").symlink_to("target")
    for path in private:
        path.chmod(0o600)
    sweep(2, out=tmp_path / "run")
    with files.replacing(tmp_path / "link") as file:
        file.write(b"new")
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
    assert (tmp_path / "target").read_bytes() == b"new"


def test_predictions_are_not_written_over_a_file_of_another_type(command, tmp_path):
    for name in ("prices.xlsx", "model.py"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(SystemExit, match="would be a CSV file"):
            command("predict", ROOT / "tests/runs/format-3/run", "iris", "--out", name)
        assert (tmp_path / name).read_text() == "mine"


def test_a_download_does_not_replace_a_file_of_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("JREG_DATA", str(tmp_path))
    (path := tmp_path / "mnist" / "t10k-labels-idx1-ubyte.gz").parent.mkdir()
    path.write_text("mine")
    with pytest.raises(FileExistsError, match="is not the published file"):
        public.read("mnist")
    assert path.read_text() == "mine"


def test_a_directory_that_cannot_be_synced_is_saved_to(tmp_path, monkeypatch):
    def sync_files_only(descriptor, sync=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_files_only)
    assert_equal(sweep(1, out=tmp_path), jreg.load(tmp_path, toys.mlp))


@posix_only
def test_without_flock_a_lock_excludes_others_and_expires_after_a_kill(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def intrude(done, total):
        if not done:
            with ThreadPoolExecutor() as pool, pytest.raises(BlockingIOError):
                pool.submit(sweep, out=tmp_path / "run").result()
            assert jreg.status(tmp_path / "run").shards == {"": "running"}
            shutil.copytree(tmp_path / "run", tmp_path / "killed")

    expected = sweep()
    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 2.0)
    assert_equal(sweep(out=tmp_path / "run", progress=intrude), expected)
    assert list(tmp_path.glob("killed/checkpoint/whole/*.lease"))
    assert_equal(sweep(out=tmp_path / "killed"), expected)
    assert not (tmp_path / "killed" / "checkpoint").exists()


def test_no_lock_is_held_while_its_directory_is_removed(tmp_path, monkeypatch):
    """Windows cannot remove or rename a directory with an open file."""
    held, unlink = [], os.unlink

    def record(path):
        held.append(path.name == "lock" and locking.is_locked(path))
        unlink(path)

    monkeypatch.setattr(type(tmp_path), "unlink", lambda path, **_: path.exists() and record(path))
    sweep(1, out=tmp_path)
    assert held and not any(held) and not (tmp_path / "checkpoint").exists()


def test_threads_on_one_directory_get_the_run_or_a_clear_refusal(tmp_path):
    def fit(arguments):
        directory, delay = arguments
        time.sleep(delay)
        try:
            return sweep(1, epochs=2, out=directory)
        except BlockingIOError:
            return None

    expected, rng = sweep(1, epochs=2), np.random.default_rng(0)
    for trial in range(5):
        with ThreadPoolExecutor(4) as pool:
            calls = [(tmp_path / str(trial), delay) for delay in rng.random(4) * trial / 10]
            runs = [run for run in pool.map(fit, calls) if run]
        assert runs and not (tmp_path / str(trial) / "checkpoint").exists()
        for run in (*runs, jreg.load(tmp_path / str(trial), toys.mlp)):
            assert_equal(run, expected)


def read_names(path):
    with safetensors.safe_open(path, "numpy") as file:
        return set(file.keys())


def test_files_have_named_leaves_and_no_more_arrays_for_more_members(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        sweep(2, out=tmp_path / "small", progress=stopping_after(3), snapshots=2)
    names = set().union(*map(read_names, tmp_path.glob("small/checkpoint/whole/*.safetensors")))
    assert "state/0/leaves/optimizer/sums/1/Dense_0/kernel" in names
    sweep(2, out=tmp_path / "small", snapshots=2), sweep(4, out=tmp_path / "large", snapshots=4)
    for name in ("weights.safetensors", "records.safetensors"):
        assert read_names(tmp_path / "small" / name) == read_names(tmp_path / "large" / name)


@pytest.mark.slow
def test_a_million_members_save_and_load(tmp_path, monkeypatch):
    monkeypatch.undo()  # the usual tiles

    def recipe(h):
        return jreg.Recipe(model=nn.Dense(1), loss=losses.squared, optimizer=optim.sgd(0.1))

    x, members = np.eye(2), jreg.population(seeds=1_000_000)
    run = jreg.fit(recipe, members, x, x[0], epochs=1, out=tmp_path, report=False)
    loaded = jreg.load(tmp_path, recipe)
    assert loaded.members.equals(run.members) and len(loaded) == 1_000_000
    for member in (0, 654_321, 999_999):
        assert_close(loaded.variables(member), run.variables(member), 0)


class WithInt4(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.variable("state", "nibbles", jnp.zeros, 2, jnp.int4)
        return nn.Dense(3)(x)


def test_variables_that_cannot_be_saved_are_refused_before_training(trained):
    with pytest.raises(ValueError, match="state/nibbles in the model's variables has dtype int4"):
        toys.fit_one(model=WithInt4())
    assert not trained


def search(**options):
    space = toys.SETTING | {"lr": log_uniform(1e-3, 1)}
    options |= {"epochs": 9, "batch_size": 32, "valid": toys.VALID, "report": False}
    return jreg.tune(toys.mlp, space, toys.X, toys.Y, trials=6, strategy="halving", **options).run


def assert_same_training(run, expected):
    assert run.members[["status", "best_epoch"]].equals(expected.members[["status", "best_epoch"]])
    columns = list(expected.history)
    np.testing.assert_allclose(run.history[columns], expected.history, rtol=5e-3)
    for member in range(len(run)):
        assert_close(run.variables(member), expected.variables(member), 5e-3)
        assert_close(run.snapshots(member), expected.snapshots(member), 5e-3)


@pytest.mark.filterwarnings("ignore:The best")
@pytest.mark.parametrize(
    ("name", "finished", "call", "saved_epochs"),
    [
        ("fit", "finished", lambda **options: sweep(snapshots=2, **options), 31),
        ("search", "finished-search", search, 18),
    ],
    ids=["fit", "search"],
)
def test_a_checkpoint_of_format_3_resumes(name, finished, call, saved_epochs, tmp_path, trained):
    """The release that wrote format 3 made these directories with the same calls."""
    directory = shutil.copytree(FORMAT_3 / name, tmp_path / name)
    with (
        pytest.warns(jreg.Notice, match="recipe could not be compared"),
        pytest.raises(KeyboardInterrupt),
    ):
        call(out=directory, progress=stopping_after(2))
    status = jreg.status(directory)
    assert status.ended + status.under_way == 6
    run, expected = call(out=directory), jreg.load(FORMAT_3 / finished, toys.mlp)
    assert len(trained) == len(expected.history) - saved_epochs
    assert_same_training(run, expected)
    assert run.history["penalty/l2"].isna().sum() == saved_epochs
    assert_equal(jreg.load(directory, toys.mlp), run)

    directory, epoch_count = shutil.copytree(FORMAT_3 / finished, tmp_path / finished), len(trained)
    with pytest.warns(jreg.Notice, match="recipe could not be compared"):
        assert_equal(call(out=directory), expected)
    assert len(trained) == epoch_count


@pytest.mark.filterwarnings("ignore::jreg.Notice")
@pytest.mark.parametrize("name", ["fit", "finished"])
def test_format_3_is_matched_by_data_options_settings_and_shapes(name, tmp_path):
    def wider(h):
        return jreg.Recipe(**vars(toys.mlp(h)) | {"model": jreg.models.MLP(hidden=(9,), outputs=3)})

    directory = shutil.copytree(FORMAT_3 / name, tmp_path / name)
    before = contents(directory)
    changes = {
        "other training rows": {"x": toys.X + 1},
        "patience = 2, not 3": {"patience": 3},
        "min_epochs = 0, not 1": {"min_epochs": 1},
        "settings or seeds": {"settings": toys.settings(lr=[0.02, 0.4])},
        "other shapes": {"recipe": wider},
    }
    for cause, change in changes.items():
        with pytest.raises(FileExistsError, match=cause):
            sweep(snapshots=2, out=directory, **change)
    assert contents(directory) == before
    extended = sweep(4, snapshots=2, out=directory)
    assert len(extended) == 8 and json.loads((directory / "run.json").read_text())["format"] == 4


@posix_only
def test_a_truncated_entry_of_the_compilation_cache_is_replaced(tmp_path):
    script = (
        "import jax; from jreg.cli import caching; caching.keep_compilations(); "
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0); jax.jit(abs)(1.0)"
    )

    def run():
        environment = os.environ | {"JREG_CACHE": str(tmp_path)}
        subprocess.run(
            [sys.executable, "-W", "error::UserWarning", "-c", script], env=environment, check=True
        )

    run()
    entry = next(tmp_path.glob("*/jit_abs*-cache"))
    entry.write_bytes(entry.read_bytes()[:50])
    run()
    assert entry.stat().st_size > 50


@posix_only
@pytest.mark.parametrize(
    ("sent", "status", "requeued"), [("USR1", 143, True), ("TERM", 143, False), ("", 0, False)]
)
def test_the_slurm_example_requeues_at_the_time_limit(sent, status, requeued, tmp_path):
    fakes = {
        "sbatch": '[[ $1 == --parsable ]] && cat > job.sh; echo "$@" >> submitted; echo "7;a"',
        "scontrol": 'echo "$@" > requeued',
        "jreg": f'printf "%s|" "$@" > called; trap "sleep 0.2; touch saved; exit 143" TERM\n'
        f'[[ -z "{sent}" ]] && exit; sleep 0.2; kill -{sent} $PPID\n'
        "for _ in {1..100}; do sleep 0.1; done",
    }
    for name, body in fakes.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o700)
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_ARRAY_JOB_ID": "7",
        "SLURM_ARRAY_TASK_ID": "3",
    }
    options = {"cwd": tmp_path, "env": os.environ | variables, "stdin": subprocess.DEVNULL}
    subprocess.run(
        ["bash", ROOT / "configs/slurm.sh", "my config.toml", "out", "8"], check=True, **options
    )
    assert subprocess.run(["bash", "job.sh"], **options).returncode == status
    assert (tmp_path / "called").read_text() == "run|my config.toml|--out|out|--shard|3/8|"
    assert (tmp_path / "saved").exists() == bool(sent)
    assert [path.read_text() for path in tmp_path.glob("requeued")] == ["requeue 7_3\n"] * requeued
    assert "--dependency=afterok:7 " in (tmp_path / "submitted").read_text()
