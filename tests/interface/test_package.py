import os
import shutil
import subprocess
import sys

import pytest

from tests.toys import ROOT


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    script = """
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
import jreg
from jreg import losses, optim, penalties
assert not {"pandas", "sklearn", "matplotlib", "flax"} & set(sys.modules)
jreg.fit, jreg.tune, jreg.compare
assert not {"matplotlib", "jinja2", "optuna"} & set(sys.modules)
assert before[0] == dict(os.environ)
assert all(jax.config.values[name] == value for name, value in before[1].items())
print("ok")
"""
    assert output(sys.executable, "-c", script) == "ok\n"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_from_an_install_outside_the_checkout(origin, tmp_path):
    if origin == "git" and not shutil.which("git"):
        pytest.skip("git is not installed")
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("jreg", "configs"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.pyc"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    pip = sys.executable, "-m", "pip"
    if origin == "wheel":
        output(*pip, "wheel", "--no-deps", "--no-build-isolation", source, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.org"
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            output(*git, *step, cwd=source)
        package = f"git+{source.as_uri()}"
    output(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    shutil.rmtree(source)

    variables = {"PYTHONPATH": str(site), "JREG_CACHE": str(tmp_path / "cache")}
    outside = {"cwd": tmp_path, "env": os.environ | variables}
    assert str(site) in output(sys.executable, "-c", "import jreg; print(jreg)", **outside)
    output(site / "bin" / "jreg", "examples", **outside)
    demo = tmp_path / "configs" / "digits.toml"
    assert demo.is_file()
    if origin == "git":  # pip built a wheel of it, and a wheel's demo is run
        return
    demo.write_text(demo.read_text("utf-8").replace("seeds = 8", "seeds = 2"), "utf-8")
    printed = output(site / "bin" / "jreg", "run", "configs/digits.toml", **outside)
    assert float(printed.split("Best setting, test accuracy: ")[1].split()[0]) > 0.95


def test_work_that_is_spread_may_spread_work_of_its_own():
    from jreg import parallel

    def total(count):
        return sum(parallel.spread(abs, range(-count, 0)))

    assert list(parallel.spread(total, range(40))) == [n * (n + 1) // 2 for n in range(40)]
