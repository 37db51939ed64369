import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest

import funcrnn as fr
from funcrnn import cli

TEXT = "the café sat on the mat.\n" * 40
TINY = ["--hidden", "24", "--embedding", "8", "--batch-size", "4", "--window", "16", "--learning-rate", "0.02"]
LAYERS = ("embedding_0", "lstm_0", "affine_0")
PINNED = pathlib.Path(__file__).parents[1] / "storage" / "format_1.safetensors"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("text").write_text(TEXT, encoding="utf-8")

    def run(*arguments):
        try:
            status = cli.main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return (status, *capsys.readouterr())

    return run


def test_it_learns_a_text_and_writes_it_back(run):
    status, out, err = run("train", "text", *TINY, "--steps", 150, "--devices", 2)
    assert status == 0 and "150/150" in err and re.search("fused|scan", out)
    assert float(re.fullmatch(r"validation loss (\d\.\d{3}) nats/char", out.splitlines()[-1])[1]) < 0.5
    written = run("sample", "model.safetensors", "--prompt", "the ca", "--length", 294, "--temperature", 0)
    assert written == (0, TEXT[:300] + "\n", "")

    model, params = fr.load_model("model.safetensors")
    ids = [fr.load("model.safetensors").metadata["alphabet"].index(character) for character in TEXT[:12]]
    assert fr.generate(model, params, ids[:6], 6, temperature=0)[0].tolist() == ids[6:]


@pytest.mark.long
def test_a_mixing_layer_learns_it_in_residual_blocks(run):
    assert run("train", "text", *TINY, "--cell", "gated_delta_net", "--steps", 100, "--dropout", 0.01)[0] == 0
    assert list(fr.load("model.safetensors").params["block_0"]) == ["gated_delta_net_0", "rms_norm_0"]
    written = run("sample", "model.safetensors", "--prompt", "the ca", "--length", 44, "--temperature", 0)
    assert written == (0, TEXT[:50] + "\n", "")


def test_the_last_line_is_the_loss_on_the_last_tenth(run):
    torch = pytest.importorskip("torch")
    out = run("train", "text", *TINY, "--steps", 5, "--batch-size", 1, "--quiet")[1]
    saved = fr.load("model.safetensors")
    embedding, cell, head = ({k: torch.tensor(np.array(v)) for k, v in saved.params[name].items()} for name in LAYERS)
    tokens = torch.tensor([saved.metadata["alphabet"].index(character) for character in TEXT[900:]])
    weights = {"weight_ih_l0": cell["w"].T, "weight_hh_l0": cell["u"].T, "bias_ih_l0": cell["b"]}
    lstm = torch.nn.LSTM(8, 24)
    lstm.load_state_dict(weights | {"bias_hh_l0": 0 * cell["b"]})
    logits = lstm(embedding["w"][tokens[:-1]])[0] @ head["w"] + head["b"]
    assert float(out.split()[-2]) == pytest.approx(torch.nn.CrossEntropyLoss()(logits, tokens[1:]).item(), abs=6e-4)


@pytest.mark.long
def test_a_model_that_is_replaced_is_kept(run):
    shutil.copy(PINNED, "model.safetensors")
    status, _, err = run("train", "text", *TINY, "--steps", 2, "--quiet")
    assert status == 0 and "model.old-1.safetensors" in err
    assert pathlib.Path("model.old-1.safetensors").read_bytes() == PINNED.read_bytes()


def test_with_no_file_it_reads_pythons_help(run):
    assert run("train", *TINY, "--cell", "gru", "--layers", 2, "--steps", 1, "--batch-size", 256)[0] == 0
    saved = fr.load("model.safetensors")
    assert "gru_1" in saved.params and set("def (self):\n") < set(saved.metadata["alphabet"])


KILLED_IN_ITS_THIRD_SAVE = """
import os, signal, sys
import tests.conftest  # the same compiler settings as here, or the bits would differ
from funcrnn import cli
from funcrnn.engine.runtime import cache
cache.write_atomically = lambda path, content: None  # a loop that is not yet in the cache must not count as a save
saves = iter([os.fsync, os.fsync, lambda file: (os.ftruncate(file, 999), os.kill(os.getpid(), signal.SIGKILL))])
os.fsync = lambda file: next(saves)(file)
cli.main(sys.argv[1:])
"""


@pytest.mark.long
def test_resuming_after_kill_9_ends_bit_for_bit_where_an_unbroken_run_does(run):
    flags = ["train", "text", *TINY, "--steps", "40", "--dropout", "0.1", "--save-every", "7", "--validate-every", "5"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_ITS_THIRD_SAVE, *flags], env=environment, timeout=300)
    assert killed.returncode == -signal.SIGKILL and fr.load("model.safetensors").position["step"] == 14
    assert run("train", "text", "--resume")[0] == run(*flags, "--resume", "--out", "unbroken")[0] == 0
    assert pathlib.Path("model.safetensors").read_bytes() == pathlib.Path("unbroken").read_bytes()


def test_a_model_in_format_1_still_samples_and_resumes(run):
    assert run("sample", PINNED, "--prompt", "the ca", "--length", 19, "--temperature", 0)[1] == TEXT[:25] + "\n"
    assert len({run("sample", PINNED, "--temperature", 2, "--seed", seed)[1] for seed in (0, 0, 1)}) == 2
    pathlib.Path("model.safetensors").write_bytes(PINNED.read_bytes())
    _, out, err = run("train", "text", "--resume", "--steps", 301)
    assert "after 301 steps" in out and "resuming from model.safetensors" in err


def test_inspect_reads_our_own_files(run):
    status, out, _ = run("inspect", PINNED)
    assert status == 0 and re.search(r"training loss \S+ at step 300\n", out) and '"hidden": 8' in out
    assert re.search(r"lstm_0/u +\(8, 32\)", out)
    fr.save("bare", {"\x1b": np.ones(2)}, metadata="\u202e")
    assert run("inspect", "bare")[1].replace("\n", "").isprintable()
    assert run("--version")[1].startswith("funcrnn ")


def test_inspect(run, shared_data):
    from funcrnn import interop

    path = shared_data / "models" / "silero_vad_16k.safetensors"
    assert run("inspect", path) == (0, interop.describe(path) + "\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["train", "missing"], "missing: No such file"),
        (["train", "."], "not an ordinary file"),
        (["train", "empty"], "is empty"),
        (["train", "text"], "too short: it has 1,000 characters.* needs 3,557"),
        (["train", "old"], "binary"),
        (["train", "--stepz", 3], "unrecognized arguments: --stepz"),
        (["train", "--steps", 0], "--steps: must be a whole number from 1"),
        (["train", "--hidden", 10**6], "to 8,192"),
        (["train", "--learning-rate", "nan"], "must be a number"),
        (["train", "--cell", "lsmt"], "invalid choice"),
        (["train", "--encoding", "klingon"], "one that Python knows"),
        (["train", "--devices", 3], "JAX finds 2"),
        (["train", "--out", "no/model"], "there is no folder"),
        (["train", "text", "--out", "text"], "would overwrite the text"),
        (["train", "--out", "text"], "which is no funcrnn model"),
        (["train", "--out", "old", "--resume"], "trained on another text"),
        (["train", "--out", "text", "--resume"], "which is no funcrnn model"),
        (["train", "--hidden", 8192, "--layers", 16, "--batch-size", 4096, "--window", 16384], "GB of memory"),
        (["train", "text", "--out", "old", "--resume", "--hidden", 9], "trained with --hidden 8"),
        (["train", "text", "--out", "old", "--resume", "--steps", 9], "300 steps already"),
        (["sample", "missing"], "missing: No such file"),
        (["sample", "text"], "not a safetensors file"),
        (["sample", "bare"], "does not hold a language model"),
        (["sample", "old", "--prompt", "the Z\x1b"], r"were not: '\\x1b', 'Z'"),
        (["inspect", "empty"], "empty"),
    ],
)
def test_each_mistake_gets_one_line(run, arguments, message):
    pathlib.Path("empty").touch()
    pathlib.Path("old").write_bytes(PINNED.read_bytes())
    fr.save("bare", {})
    status, out, err = run(*arguments)
    assert status and not out and re.fullmatch(f"funcrnn: error: .*{message}.*\n", err)


def test_the_encoding_is_printed_and_can_be_named(run, monkeypatch):
    monkeypatch.setattr(cli.language_model, "explain", lambda *_: sys.exit(0))
    pathlib.Path("text").write_bytes(
        ("В лесу было тихо, и только ветер шумел в высоких соснах.\n" * 9).encode("cp1251")
    )
    _, out, err = run("train", "text", *TINY)
    assert "read as windows-1251" in out.lower() and "is a guess" in err
    assert "read as koi8-r" in run("train", "text", *TINY, "--encoding", "koi8-r")[1]


def test_sizes_are_compared_with_the_memory(run, monkeypatch):
    monkeypatch.setattr(cli.commands, "host_memory", lambda: 1e9)
    monkeypatch.setattr(cli.text, "host_memory", lambda: 30_000)
    for sizes in (["--hidden", 8192], ["--embedding", 8192, "--window", 2000], ["--batch-size", 4096]):
        status, _, err = run("train", "never_read", *sizes)
        assert status == 1 and re.search("GB of memory, and there are 1.0 GB. Lower --hidden", err)
    pathlib.Path("text").write_text("".join(map(chr, range(0x4E00, 0x4E00 + 9000))), encoding="utf-8")
    monkeypatch.setattr(cli.commands, "host_memory", lambda: 1e8)
    assert "A training step needs" in run("train", "text", "--encoding", "utf-8")[2]  # for its alphabet alone
    pathlib.Path("text").write_text(TEXT * 40, encoding="utf-8")
    assert "Reading text needs" in run("train", "text")[2]


@pytest.mark.parametrize("size", ["layers", "hidden"])
def test_a_files_own_sizes_must_be_those_of_its_weights(run, size):
    saved = fr.load(PINNED)
    saved.metadata["recipe"][size] = 10**8
    fr.save("model", saved.params, metadata=saved.metadata)
    assert "does not hold a language model" in run("sample", "model")[2]


def test_a_long_prompt_is_read_in_pieces(run):
    assert run("sample", PINNED, "--prompt", TEXT[:257], "--length", 18, "--temperature", 0)[1] == TEXT[:275] + "\n"


def test_sigterm_saves_and_gives_143_and_a_second_run_is_refused(run, monkeypatch):
    def show(*_):
        monkeypatch.setattr("funcrnn.train.loop.show", lambda *_: None)
        assert "Another run is saving to model.safetensors" in run("train", "text")[2]
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("funcrnn.train.loop.show", show)
    with warnings.catch_warnings(action="default"):
        status, _, err = run("train", "text", *TINY, "--quiet")
    assert status == 143 and "terminated after step 10" in err and fr.load("model.safetensors").position["step"] == 10
