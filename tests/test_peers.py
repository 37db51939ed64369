import os
import pathlib
import subprocess
import sys

FILES = {
    "flax/__init__.py": "",
    "flax/nnx.py": "import math\nmath.a_name_that_a_later_version_removed",
    "test_at_the_top.py": "from flax import nnx\ndef test_it(): ...",
    "test_inside.py": """
def test_a_broken_peer(): from flax import nnx
def test_a_sound_peer(): import flax
def test_a_wrong_name_of_ours(): from flax import misspelt
def test_a_missing_module_of_ours(): import misspelt
""",
}


def test_only_a_peer_that_does_not_import_is_a_reason_to_skip(tmp_path):
    (tmp_path / "flax").mkdir()
    for name, text in {**FILES, "peers.py": pathlib.Path(__file__).with_name("peers.py").read_text("utf-8")}.items():
        (tmp_path / name).write_text(text)
    command = sys.executable, "-m", "pytest", "-p", "peers", "-rs", "--assert=plain"
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "2 failed, 1 passed, 2 skipped" in printed
    assert "flax.nnx does not import here: AttributeError" in printed
