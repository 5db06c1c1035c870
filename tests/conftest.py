import gc
import os
import sys
from unittest import mock

import hypothesis
import jax
import pytest
import threadpoolctl
from jax.experimental.compilation_cache import compilation_cache

from jreg.cli import main
from jreg.training import plan

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None)
hypothesis.settings.load_profile("quick")
# Most of the tests' time is compilation, so by default it is cut short. With this variable set,
# they get the compiler options and tile widths that users get.
IS_PRODUCTION = bool(os.environ.get("JREG_TEST_PRODUCTION"))
# XLA reads its flags once, so the processes that tests start get the usual ones.
QUICK = "--xla_cpu_opt_preset=FAST_COMPILE --xla_cpu_parallel_codegen_split_count=1"
if not IS_PRODUCTION:
    with mock.patch.dict(os.environ, XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} {QUICK}"):
        jax.numpy.zeros(1).block_until_ready()


def pytest_collection_finish():
    """Tracing makes many objects, and BLAS's idle threads spin on the other workers' cores."""
    gc.freeze()
    gc.set_threshold(100_000)
    threadpoolctl.threadpool_limits(1)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers end together."""
    items.sort(key=lambda item: item.path.name not in ("test_docs.py", "test_contract.py"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Where programs are tiny, optimising their machine code takes longer than running it."""
    large = "test_fitting.py", "[images.md]", "[tables.md]", "[comparing.md]"
    large += "[README.md]", "the_readme_shows", "TestSimulation", "a_million_members"
    large += ("changes_no_bit",)  # which is about the code that users get
    tiny = not IS_PRODUCTION and not any(part in item.nodeid for part in large)
    jax.config.update("jax_disable_most_optimizations", tiny)


@pytest.fixture(autouse=True, scope="session")
def shared_programs(tmp_path_factory):
    """A program is compiled once, whichever worker or test wants it."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True, scope="module")
def tile_widths(request):
    """Each width is a compilation. The files that test how members are packed keep them all."""
    packing = "test_independence.py", "test_stopping.py", "test_caching.py", "test_scaling.py"
    usual = plan.choose

    def widest(*arguments):
        chosen = usual(*arguments)
        return chosen._replace(widths=chosen.widths[:1])

    keeps_all = IS_PRODUCTION or request.path.name in packing
    with mock.patch.object(plan, "choose", usual if keeps_all else widest):
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles, in any thread."""
    seen = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command line in an empty folder. Gives its output, or raises SystemExit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("JREG_CACHE", "")
    monkeypatch.delenv("JREG_TRACEBACK", raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jreg", *map(str, arguments)])
        try:
            main()
        except SystemExit as ending:
            if ending.code:
                raise
        return capsys.readouterr().out

    return run
