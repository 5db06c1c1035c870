"""Kill `jreg run` at random moments, run it again, and compare each result with an unbroken run.

A folder is killed up to three times, in turn by SIGKILL, SIGTERM and SIGINT, before it may finish.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = """
data.source = "digits"
recipe = {{ hidden = [32], lr = 3e-3 }}
sweep.dropout = [0.1, 0.3, 0.5]
population.seeds = {seeds}
fit = {{ epochs = {epochs}, batch_size = 32, patience = 30, snapshots = 2 }}
"""
COMPARED = "weights.safetensors", "records.safetensors", "members.csv", "history.csv"
SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT


def start(out: Path) -> subprocess.Popen[bytes]:
    """The command, once it has claimed its folder or has ended."""
    plan = out / "checkpoint/plan.json"

    def stamp() -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return plan.stat().st_mtime_ns
        return None

    before, command = stamp(), [sys.executable, "-m", "jreg", "run", "sweep.toml", "--out", out]
    environment = os.environ | {"JREG_CACHE": str(out.parent / "cache")}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    process = subprocess.Popen(command, cwd=out.parent, env=environment, **quiet)
    while process.poll() is None and stamp() in (before, None):
        time.sleep(0.01)
    return process


def finish(out: Path) -> float:
    """The seconds from claiming the folder to leaving a run in it."""
    process, began = start(out), time.monotonic()
    while process.poll() is None and not (out / "run.json").exists():
        time.sleep(0.01)
    took, errors = time.monotonic() - began, process.communicate()[1]
    if process.returncode:
        sys.exit(errors.decode())
    return took


def trial(folder: Path, kills: int, seed: int) -> None:
    span, rng = finish(folder / "unbroken"), random.Random(seed)
    signals, done, slowest = itertools.cycle(SIGNALS), 0, 0.0
    for number in itertools.count():
        out = folder / str(number)
        for _ in range(min(3, kills - done)):
            process, moment = start(out), rng.uniform(0, span)
            try:
                process.wait(moment)
                span = 0.8 * span  # compiled programs are cached by now
                break
            except subprocess.TimeoutExpired:
                sent = time.monotonic()
                process.send_signal(next(signals))
                process.communicate()
                done, slowest = done + 1, max(slowest, time.monotonic() - sent)
            if (out / "run.json").exists():
                break
        finish(out)
        for name in COMPARED:
            if (out / name).read_bytes() != (folder / "unbroken" / name).read_bytes():
                sys.exit(f"after {done} kills, {name} differs from that of the unbroken run")
        if done == kills:
            print(
                f"After {kills} kills, all {number + 1} runs equal the unbroken one, byte for byte."
            )
            print(f"The slowest exit took {slowest:.2f} s.")
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--epochs", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        Path(temporary, "sweep.toml").write_text(CONFIG.format_map(vars(options)))
        trial(Path(temporary), options.kills, options.seed)
