"""A run's file is its own, and neither a signal nor a failed save loses the run."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest

import funcrnn as fr
from tests.support import assert_close
from tests.train.test_fit import BATCHES, by_hand, fit


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "runs").mkdir()
    return tmp_path / "runs" / "run.safetensors"


def terminate(*_):
    assert callable(signal.getsignal(signal.SIGTERM))  # else it would end the tests
    signal.raise_signal(signal.SIGTERM)


def test_sigterm_saves_and_exits_and_the_run_resumes(path):
    with pytest.warns(RuntimeWarning, match="terminated after step 3"), pytest.raises(SystemExit, match="143"):
        fit(epochs=2, path=path, report_every=3, callback=terminate)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and os.listdir(path.parent) == [path.name]
    assert_close(fr.load(path).params, by_hand(BATCHES[:3])[0])
    assert_close(fit(epochs=2, path=path, resume=True)[0], by_hand(BATCHES * 2)[0])


@pytest.mark.parametrize(("loader", "step"), [("batches", 2), ("validation", 4)])
def test_sigterm_does_not_wait_for_a_loader(path, loader, step):
    class Stuck:
        def __iter__(self):
            yield from BATCHES[:2]
            terminate()
            pytest.fail("the loader was waited for")

    with pytest.warns(RuntimeWarning, match="terminated"), pytest.raises(SystemExit):
        fit(path=path, **{loader: Stuck()})
    assert fr.load(path).position["step"] == step


def test_the_programs_own_handler_runs_once_the_file_is_there(path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(fr.load(path).position["step"]))
    try:
        with pytest.warns(RuntimeWarning, match="terminated"):
            history = fit(path=path, report_every=2, callback=terminate)[1]
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (seen, history.stopped) == ([2], "terminated")


def test_a_last_save_that_fails_keeps_the_run_in_the_error_and_in_a_copy(path, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"run\.safetensors.*\n.*\.result.*also saved as") as caught:
        fit(path=path, report_every=4, callback=lambda *_: shutil.rmtree(path.parent))
    (copy,) = tmp_path.glob("funcrnn-*/run.safetensors")
    assert str(copy) in str(caught.value)
    assert_close([caught.value.history.checkpoint.result, fr.load(copy).result], [by_hand(BATCHES)[0]] * 2)


def test_a_save_on_the_way_that_fails_is_tried_again(path):
    def outage(_, history):
        {1: lambda: shutil.rmtree(path.parent), 2: path.parent.mkdir}.get(history.step, list)()

    with pytest.warns(RuntimeWarning, match=r"goes on.*run\.safetensors"):
        fit(path=path, report_every=1, save_every=2, callback=outage)
    assert fr.load(path).position["step"] == 4


@pytest.mark.parametrize("resume", [False, True])
def test_a_file_that_is_not_ours_is_left_alone(path, resume):
    path.write_text("my thesis")
    with pytest.raises(FileExistsError, match=r"would overwrite .*run\.safetensors"):
        fit(path=path, resume=resume, loss=lambda *_: pytest.fail("it trained"))
    assert path.read_text() == "my thesis"


def test_so_is_one_that_appears_during_the_run_but_not_an_empty_one(path):
    path.touch()
    with pytest.raises(FileExistsError):
        fit(path=path, report_every=1, callback=lambda *_: path.write_text("my thesis"))
    assert path.read_text() == "my thesis"


def test_a_second_run_in_this_process_is_refused_under_any_name(path):
    (link := path.with_name("link")).symlink_to(path)
    with pytest.raises(BlockingIOError, match="Another run is saving to"):
        fit(path=path, report_every=4, callback=lambda *_: fit(path=link))
    assert fit(path=link)[1].step == 4


LEAVES_A_WORKER_BEHIND = """
import os, sys
from funcrnn.train.run_file import _locked
with _locked(sys.argv[1]):
    if not os.fork():
        print("forked", flush=True)
    os.read(0, 1)
    os._exit(0)
"""


def test_a_live_process_keeps_others_off_and_a_killed_one_does_not(path):
    command, environment = (
        [sys.executable, "-c", LEAVES_A_WORKER_BEHIND, path],
        {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment
    ) as other:
        assert other.stdout.readline() == b"forked\n"
        with pytest.raises(BlockingIOError, match="Another run"):
            fit(path=path)
        other.kill()
        other.wait()
        assert fit(path=path)[1].step == 4
    assert os.listdir(path.parent) == [path.name]
