import collections
import functools
import gc
import importlib
import os
import pathlib
import random
import shutil
import tempfile

os.environ.setdefault("KERAS_BACKEND", "jax")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)  # Also for subprocesses that import this module.
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_traceback_in_locations_limit", 0)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")

pytest_plugins = ["tests.peers"]

SHARED_DATA = pathlib.Path(__file__).resolve().parents[2] / "shared" / "data"
ENGINE_TESTS = pathlib.Path(__file__).resolve().parent / "engine"


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="fail the run if any test is skipped")
    parser.addoption("--quick", action="store_true", help="leave out most cases of the tests that are marked long")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # Workers and subprocesses inherit it.
        os.environ["FUNCRNN_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="funcrnn-tests-")
        config.add_cleanup(functools.partial(shutil.rmtree, folder))
    gc.set_threshold(50_000)  # Tracing makes many small objects, and few of them are garbage.
    os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {os.environ.get('XLA_FLAGS', '')}"
    # JAX 0.10's older emitters compile quicker, and can only be chosen for a whole process. JAX 0.12 refuses the flag.
    engine_alone = all(pathlib.Path(path).resolve().is_relative_to(ENGINE_TESTS) for path in config.args)
    if jax.__version_info__ < (0, 11) and not engine_alone:
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}"


def pytest_collection_modifyitems(config, items):
    """With --quick, a long test keeps a fixed quarter of its cases. If it has only one, it is left out."""
    if not config.getoption("--quick"):
        return
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("long"):
            cases[item.nodeid.partition("[")[0]].append(item)
    left_out = [item for name, own in cases.items() for item in random.Random(name).sample(own, _spared(len(own)))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def _spared(count):
    return count * 3 // 4 or 1


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Compiling takes most of the suite's time, so XLA optimises only the engine's tests and those marked so."""
    marked = item.get_closest_marker("optimised") is not None
    if marked:
        jax.clear_caches()  # JAX would reuse what an earlier test compiled without optimisations
    optimised = marked or item.path.resolve().is_relative_to(ENGINE_TESTS)
    jax.config.update("jax_disable_most_optimizations", not optimised)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--fail-on-skip") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def _one_step_at_a_time(request, monkeypatch):
    """Each unrolled copy of a step is compiled again, so only the hoisted scan's own tests have them on a CPU."""
    if request.path.name != "test_hoisted.py" and jax.default_backend() == "cpu":
        monkeypatch.setattr("funcrnn.engine.targets.xla.hoisted.UNROLL", 1)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def only_cc(monkeypatch):
    """The machine has no compiler but the one that `CC` names."""
    compiler = importlib.import_module("funcrnn.engine.runtime.compiler")
    candidates = compiler._candidates
    monkeypatch.setattr(compiler, "_candidates", lambda *settings: [next(candidates(*settings))])
    monkeypatch.setattr(compiler, "_first_that_works", functools.cache(compiler._first_that_works.__wrapped__))


@pytest.fixture
def no_compiler(only_cc, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")


@pytest.fixture(params=["scan", "fused", "hoisted"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the outside data is not at ../shared/data")
    return SHARED_DATA
