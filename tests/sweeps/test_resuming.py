"""Whatever cuts a run short, the same call ends as an unbroken one, to the last bit."""

import errno
import json
import os
import shutil
import signal
import threading

import pandas as pd
import pytest

import jreg
from jreg import files, storage
from jreg.checkpoints import journal
from jreg.search import log_uniform
from jreg.training import plan, tiles
from tests import toys
from tests.sweeps.common import SETTINGS, assert_equal, contents, stopping_after, sweep


@pytest.fixture
def broken(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        sweep(out=tmp_path, progress=stopping_after(6))
    return tmp_path


@pytest.mark.parametrize("options", [{}, {"snapshots": 2}, {"keep": 2}], ids=str)
def test_no_epoch_is_lost_or_repeated_however_often_it_is_stopped(options, tmp_path, trained):
    whole, epochs, stops = sweep(**options), len(trained), 0
    assert {"stopped", "finished"} <= set(whole.members.status)
    while not storage.holds_run(tmp_path):
        try:
            run = sweep(out=tmp_path, progress=stopping_after(3), **options)
        except KeyboardInterrupt:
            stops += 1
    assert stops >= 3 and len(trained) == 2 * epochs
    assert_equal(run, whole)
    assert_equal(jreg.load(tmp_path, toys.mlp), whole)
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize("strategy", ["halving", "coarse_to_fine", "bayesian"])
def test_a_resumed_search_proposes_and_prunes_as_an_unbroken_one(strategy, tmp_path, trained):
    def search(**options):
        space, rows = toys.SETTING | {"lr": log_uniform(1e-3, 1)}, (toys.X, toys.Y)
        options |= {"epochs": 9, "batch_size": 32, "valid": toys.VALID, "report": False}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jreg.checks, "notice", lambda text: None)
            return jreg.tune(toys.mlp, space, *rows, trials=12, strategy=strategy, **options)

    whole, epochs = search(), len(trained)
    for count in (5, 9):
        with pytest.raises(KeyboardInterrupt):
            search(out=tmp_path, progress=stopping_after(count))
    found = search(out=tmp_path)
    assert len(trained) == 2 * epochs and whole.trials.pruned.any()
    assert_equal(found.run, whole.run)
    pd.testing.assert_frame_equal(*(s.trials.drop(columns="seconds") for s in (found, whole)))


def test_a_crash_at_any_write_leaves_a_folder_that_opens_and_resumes(tmp_path, monkeypatch):
    """The folder is copied as a crash would leave it, while a finished run is extended."""
    small, whole, copies = sweep(1, epochs=2, out=tmp_path / "run"), sweep(2, epochs=2), []
    replace, unlink = os.replace, os.unlink

    def crashing(function):
        def call(*arguments, **options):
            copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies))))
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", crashing(replace))
        patch.setattr(os, "unlink", crashing(unlink))
        sweep(2, epochs=2, out=tmp_path / "run")
    assert len(copies) >= 10
    for copy in copies:
        opened = jreg.load(copy, toys.mlp)
        assert_equal(opened, small if len(opened) == len(small) else whole)
        assert_equal(sweep(2, epochs=2, out=copy), whole)
        assert jreg.status(copy).whole


def test_members_under_way_are_saved_as_time_passes(tmp_path, monkeypatch, trained):
    monkeypatch.setattr(journal.Journal, "interval", 0)
    monkeypatch.setattr(journal.Journal, "tick", journal.Journal.save)
    seen = []

    def look(done, total):
        seen.append(jreg.status(tmp_path / "run"))
        if len(seen) == 5:
            shutil.copytree(tmp_path / "run", tmp_path / "killed")
        assert len(list(tmp_path.glob("run/checkpoint/whole/*.safetensors"))) <= 6

    whole, epochs = sweep(out=tmp_path / "run", progress=look), len(trained)
    assert seen[4].under_way and seen[4].shards == {"": "running"}
    assert_equal(sweep(out=tmp_path / "killed"), whole)
    assert len(trained) <= 2 * epochs - 6


def test_a_signal_is_saved_for_and_then_reaches_its_handler(tmp_path):
    def handler(number, frame):
        seen.append(jreg.status(tmp_path))

    seen, old = [], signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(SystemExit, match="143"):
            sweep(
                out=tmp_path, progress=lambda done, _: done and signal.raise_signal(signal.SIGTERM)
            )
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, old)
    assert seen[0].under_way and seen[0].shards == {"": "interrupted"}


def test_more_seeds_and_settings_train_only_the_new_members(tmp_path, trained):
    whole = sweep(snapshots=2)
    first = sweep(2, SETTINGS[1:], snapshots=2, out=tmp_path, report=True)
    trained.clear()
    assert_equal(sweep(snapshots=2, out=tmp_path), whole)
    assert len(trained) == len(whole.history) - len(first.history)
    assert_equal(jreg.load(tmp_path, toys.mlp), whole)
    assert not (tmp_path / storage.FINDINGS).exists()  # which was of the smaller run


@pytest.mark.parametrize("finished", [False, True])
def test_another_call_is_refused_with_the_cause_and_changes_nothing(broken, finished):
    if finished:
        sweep(out=broken)
    before = contents(broken)
    changes = {
        "with epochs = 8, not 9": {"epochs": 9},
        "with other training rows": {"x": toys.X + 1},
        "with other validation rows": {"valid": toys.VALID},
        "2 members whose settings or seeds this one lacks": {"seeds": 2},
        "recipe, folds or init computed": {"recipe": lambda h: toys.mlp(h | {"lr": h["lr"] / 2})},
    }
    for cause, change in changes.items():
        with pytest.raises(FileExistsError, match=cause):
            sweep(out=broken, **change)
    assert contents(broken) == before


def test_a_second_process_is_refused(tmp_path):
    def intrude(done, total):
        if not done:
            with pytest.raises(BlockingIOError, match="another process is training"):
                sweep(out=tmp_path)

    assert_equal(sweep(out=tmp_path, progress=intrude), sweep())


def test_a_truncated_altered_missing_or_newer_file_is_named(broken):
    with pytest.raises(FileNotFoundError, match="is not finished"):
        jreg.load(broken, toys.mlp)
    part, index = next(broken.rglob("*.safetensors")), broken / "checkpoint/whole/index.json"
    damages = [
        (part, lambda content: content[:-9], "is damaged"),
        (part, lambda content: content[:-1] + bytes([content[-1] ^ 1]), "is damaged"),
        (index, lambda content: content.replace(b"false", b"true"), "is damaged"),
        (index, lambda content: json.dumps({"format": 99}).encode(), "has format 99"),
    ]
    for path, damage, message in damages:
        content = path.read_bytes()
        path.write_bytes(damage(content))
        with pytest.raises(ValueError, match=f"{path.name} {message}"):
            sweep(out=broken)
        path.write_bytes(content)
    part.unlink()
    with pytest.raises(FileNotFoundError, match=part.name):
        sweep(out=broken)


def test_a_full_disk_is_named_and_leaves_the_checkpoint_whole(broken, monkeypatch):
    def sync(path):
        if path.parent.name == "whole":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(broken)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no room to write"):
        patch.setattr(files, "_sync", sync)
        sweep(out=broken)
    assert contents(broken) == before
    assert_equal(sweep(out=broken), sweep())


def test_a_run_that_only_diverged_leaves_its_folder_free(tmp_path):
    with pytest.raises(FloatingPointError):
        sweep(settings=toys.settings(lr=[1e38]), out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_cancelled_long_epoch_keeps_the_epochs_before_it(tmp_path, monkeypatch, trained):
    monkeypatch.setattr(plan, "choose", lambda *_: plan.Plan((2,), 1, 0, steps_per_call=3))
    whole, epoch_count, advance = sweep(), len(trained), tiles.Job.advance

    def advance_slowly(job, tile):
        if tile.epoch.max() == 2:
            waiting.set()
            assert job.cancelled.wait(60)
        return advance(job, tile)

    def interrupt_if_waiting():
        if waiting.is_set():
            waiting.clear()
            raise KeyboardInterrupt

    waiting = threading.Event()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tiles.Job, "advance", advance_slowly)
        patch.setattr(jreg.interruption, "check", interrupt_if_waiting)
        sweep(out=tmp_path)
    assert_equal(sweep(out=tmp_path), whole)
    assert len(trained) == 2 * epoch_count
