"""What only real processes can show."""

import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import jreg
from tests import toys
from tests.sweeps.common import sweep
from tests.toys import ROOT, assert_close

QUICK = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


def test_two_hosts_with_two_devices_each_give_the_one_process_run(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.sweeps.host"]
    plain = {name: value for name, value in QUICK.items() if "proxy" not in name.lower()}
    options = {"cwd": ROOT, "env": plain | {"JAX_PLATFORMS": "cpu"}}
    hosts = [subprocess.Popen([*command, i, str(port), tmp_path], **options) for i in "01"]
    try:
        whole = sweep(4)
        assert [host.wait(180) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    for name in ("shared", "0", "1"):
        run = jreg.load(tmp_path / name, toys.mlp)
        np.testing.assert_allclose(run.history, whole.history, 1e-3)
        assert_close(run.predict_members(toys.X), whole.predict_members(toys.X), 1e-3)


@pytest.mark.slow
def test_a_command_that_is_killed_resumes_to_the_unbroken_run():
    script = [sys.executable, ROOT / "scripts/kill_and_resume.py", "--kills=2", "--seeds=1"]
    assert "2 kills" in subprocess.check_output([*script, "--epochs=40"], env=QUICK, text=True)


LONG_EPOCH = """
import flax.linen as nn, numpy as np, jreg
from jreg.training import tiles

class Deep(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.relu(nn.Dense(1024)(x))
        return nn.Dense(1)(x)

def recipe(h):
    return jreg.Recipe(model=Deep(), loss=jreg.losses.squared, optimizer=jreg.optim.adam(1e-3))

advance = tiles.Job.advance
tiles.Job.advance = lambda *arguments: print("training", flush=True) or advance(*arguments)
x = np.zeros((4_000_000, 1), np.float32)  # an epoch of several hours
jreg.fit(recipe, jreg.population(), x, x, epochs=1, batch_size=8, out={out})
"""


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.parametrize("out", [None, "run"])
def test_ctrl_c_ends_a_script_in_a_long_epoch(out, tmp_path):
    script = "import signal; signal.signal(2, signal.default_int_handler)" + LONG_EPOCH
    command = [sys.executable, "-c", script.format(out=repr(out))]
    with subprocess.Popen(command, cwd=tmp_path, env=QUICK, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"training\n"
            time.sleep(2)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()
