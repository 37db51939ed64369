"""A run's file is its own, and neither a signal nor a failed save loses the run."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import funcrnn as fr
from tests.support import assert_close, random_params
from tests.train.test_fit import BATCHES, SGD, by_hand, fit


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
    assert fit(path=link, resume=True)[1].step == 4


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


XS = np.random.default_rng(0).normal(size=(8, 3, 2)).astype(np.float32)
MODEL = fr.stack(fr.last(), fr.affine(2), fr.tanh())
PARAMS = random_params(MODEL, XS)


def fit_model(model, data=(XS, XS[:, 0]), loss="mse", **options):
    return fr.fit(loss, model, SGD, data, progress=False, **options)


@pytest.mark.parametrize(
    ("data", "loss", "message"),
    [
        ((XS * np.nan, XS[:, 0]), "mse", "no good step.*at step 1, the loss is nan"),
        ((XS, XS[:, 0] * np.nan), "mse", "no good step.*every target NaN"),
        ([(XS, np.zeros(8, int)), (XS, np.full(8, 2))], "softmax_ce", "classes are 0 to 1"),
    ],
)
def test_a_run_with_no_good_step_or_with_wrong_labels_raises_and_leaves_the_file(path, data, loss, message):
    fr.save_model(path, MODEL, PARAMS)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        fit_model(MODEL, data, loss, path=path, epochs=10**6, save_every=2)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_nor_is_a_run_saved_that_had_no_batch_or_was_stopped_at_once(path):
    def interrupted(_):
        raise KeyboardInterrupt

    with pytest.raises(ValueError, match="no batches"):
        fit(batches=[], path=path)
    with pytest.raises(KeyboardInterrupt):
        fit(batches=interrupted, path=path)
    assert not os.listdir(path.parent)


def test_each_model_that_is_replaced_is_kept_and_one_that_is_resumed_is_not(path):
    fr.save_model(path, MODEL, PARAMS)
    contents = []
    for number in (1, 2):
        contents.append(path.read_bytes())
        with pytest.warns(UserWarning, match=rf"kept as .*run\.old-{number}\.safetensors"):
            fit(path=path, steps=number + 1, save_every=1)
    fit(path=path, resume=True)
    assert [file.read_bytes() for file in sorted(path.parent.iterdir()) if file != path] == contents


@pytest.mark.filterwarnings("ignore:.*held another model")
def test_fine_tuning_keeps_the_metadata_and_a_new_model_does_not(path):
    fr.save_model(path, MODEL, PARAMS, metadata={"mean": 3})
    fit_model(fr.load_model(path), path=path)
    assert fr.load(path).metadata == {"mean": 3}
    fit_model(fr.load_model(path), path=path, metadata={"mean": 4})
    assert fr.load(path).metadata == {"mean": 4}
    fit_model(MODEL, path=path)
    assert fr.load(path).metadata is None


def test_only_the_same_architecture_resumes(path):
    fit_model(MODEL, path=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="another architecture"):
        fit_model(fr.stack(fr.last(), fr.affine(2), fr.sigmoid()), path=path, resume=True, epochs=2)
    assert path.read_bytes() == before
    assert fit_model(fr.load_model(path), path=path, resume=True, epochs=2)[1].step == 2


def test_a_loss_of_ones_own_saves_a_whole_model(path):
    batches = [{"xs": XS, "ys": XS[:, 0]}]

    def loss(p, b):
        return ((fr.unroll(MODEL, p, b["xs"])[0] - b["ys"]) ** 2).mean()

    params, _ = fit_model((MODEL, PARAMS), batches, loss, path=path)
    assert fr.load_model(path)[0] == MODEL
    assert_close([params, fr.load_model(path)[1]], [fit_model((MODEL, PARAMS))[0]] * 2)
    fit_model(PARAMS, batches, loss, path=path, resume=True, epochs=2)
    assert fr.load_model(path)[0] == MODEL


def test_the_best_parameters_are_resumed_only_by_the_monitor_that_chose_them(path):
    options = {"validation": BATCHES, "patience": 9, "path": path, "resume": True}
    fit(**options, epochs=1, monitor=("loss", "max"))
    with pytest.raises(ValueError, match=r"chosen by `monitor=.*max"):
        fit(**options, epochs=2)
    assert "best_step=4" in repr(fit(**options, epochs=2, monitor=("loss", "max"))[1])


ROWS = np.arange(12.0, dtype=np.float32)
LOADERS = {
    "list": lambda size: list(ROWS.reshape(-1, size)),
    "generator": lambda size: lambda epoch: iter(ROWS.reshape(-1, size)),
    "buckets": lambda size: fr.bucket_batches(ROWS[:, None], size),
    "stream": lambda size: fr.stream_batches(ROWS, 1, size),
}


def rows_trained_on(path, batches, **limit):
    def loss(w, batch):
        return {"loss": w**2, "rows": getattr(batch, "data", batch).size}

    return fit(loss, batches=batches, params=1.0, path=path, resume=True, **limit)[1].training["rows"]


@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("size", [2, 6])
def test_the_batch_size_may_change_between_epochs_and_not_within_one(path, loader, size):
    rows_trained_on(path, loader(4), steps=2)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"within epoch 1, in batches of .*4 .*With batches of .*{size} .*`epochs=1`"):
        rows_trained_on(path, loader(size), epochs=2)
    assert path.read_bytes() == before
    rows_trained_on(path, loader(4), epochs=1)
    assert rows_trained_on(path, loader(size), epochs=1) == [4] * 3
    assert rows_trained_on(path, loader(size), epochs=2) == [4] * 3 + [size] * (12 // size)


def test_a_run_that_ends_by_steps_knows_that_its_epoch_is_over_and_uneven_batches_resume(path):
    rows_trained_on(path, LOADERS["list"](4), steps=3)
    assert rows_trained_on(path, LOADERS["list"](3), epochs=2) == [4] * 3 + [3] * 4
    uneven, other = [ROWS[:2], ROWS[:3], ROWS[:3], ROWS[:2]], path.with_name("other")
    rows_trained_on(other, uneven, steps=2)
    assert rows_trained_on(other, uneven[1:] + uneven[:1], epochs=1) == [2, 3, 2, 2]
