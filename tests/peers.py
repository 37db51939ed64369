"""A pytest plugin that skips, with the reason, whatever needs a peer that does not import here.

Other frameworks lag behind the newest JAX and Python, and then fail while they are imported, with any kind of error.
Import such a peer inside the tests that need it: at the top of a file, it takes the whole file with it.
"""

import traceback

import pytest

PEERS = {"equinox", "fla", "flax", "haiku", "keras", "onnx", "onnxruntime", "torch", "transformers"}


def why_a_peer_does_not_import(error):
    """None if the error has another cause, such as a name that our own code asks of a peer and that it lacks."""
    if isinstance(error, ModuleNotFoundError) and error.name in PEERS:
        return f"{error.name} is not installed"
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "<module>" and module.partition(".")[0] in PEERS:
            return f"{module} does not import here: {error!r}"[:200]
    return error.__cause__ and why_a_peer_does_not_import(error.__cause__)


def _skip_if_a_peer_is_the_cause(report, call, path):
    if report.failed and call and call.excinfo and (reason := why_a_peer_does_not_import(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (str(path), 1, f"Skipped: {reason}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _skip_if_a_peer_is_the_cause((yield), call, item.path)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _skip_if_a_peer_is_the_cause(report, getattr(report, "call", None), collector.path)
