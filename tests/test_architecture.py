import ast
import collections
import pathlib
import subprocess
import sys

import pytest

PACKAGE = pathlib.Path(__file__).resolve().parents[1] / "funcrnn"
MAY_IMPORT = {
    "built_in": set(),
    "cell": {"built_in", "display"},
    "atomic": set(),
    "decompositions": set(),
    "display": set(),
    "quantized": set(),
    "values": set(),
    "handwritten": {"built_in", "cell"},
    "retiming": {"cell", "display"},
    "layers": {"cell", "display", "retiming"},
    "cells": {"cell", "display", "layers"},
    "compose": {"built_in", "cell", "display", "retiming", "layers"},
    "engine": {"atomic", "decompositions"},
    "sequence": {"built_in", "cell", "display", "retiming", "handwritten", "engine"},
    "optim": {"cell"},
    "interop": {"built_in", "cell", "display", "retiming", "layers", "cells", "compose", "sequence", "atomic"}
    | {"decompositions"},
}
# Each of these may import any room above but the engine, and those before it here.
ON_TOP = ["testing", "plot", "devices", "data", "storage", "train", "__init__", "cli", "__main__"]
ROOMS = sorted({source.relative_to(PACKAGE).parts[0].removesuffix(".py") for source in PACKAGE.rglob("*.py")})


def imports_of(room):
    for source in [*PACKAGE.glob(f"{room}.py"), *PACKAGE.glob(f"{room}/**/*.py")]:
        for node in ast.walk(ast.parse(source.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{source} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_imports_only_what_it_may(room):
    imported = set(imports_of(room))
    rooms = {[*name.split("."), "__init__"][1] for name in imported if name.split(".")[0] == "funcrnn"} - {room}
    rooms -= {"quantized", "values"}  # about arrays, which any room may meet
    assert rooms <= ({*MAY_IMPORT, *ON_TOP[: ON_TOP.index(room)]} - {"engine"} if room in ON_TOP else MAY_IMPORT[room])


def test_one_module_uses_jaxs_private_parts():
    users = [source.name for source in PACKAGE.rglob("*.py") if "jax._src" in source.read_text("utf-8")]
    assert users == ["internals.py"]


ENGINE_FROM_THE_BOTTOM = [
    "graph",
    "program",
    "runtime",
    "autodiff",
    "lower",
    "passes",
    "targets",
    "stream",
    "on_cpu",
    "stages",
    "worth",
    "choose",
    "primitive",
    "run",
    "intercept",
    "scan",
    "while_loop",
    "accelerate",
]
ENGINE_KEPT_APART = {"autodiff": {"program", "runtime"}, "lower": {"autodiff"}, "targets": {"autodiff"}}


def engine_imports_of(part):
    return {name.removeprefix("funcrnn.engine.") for name in imports_of(f"engine/{part}") if "funcrnn.engine" in name}


def test_imports_in_the_engine_go_one_way():
    parts = {source.relative_to(PACKAGE).parts[1].removesuffix(".py") for source in PACKAGE.glob("engine/**/*.py")}
    assert parts == {*ENGINE_FROM_THE_BOTTOM, "__init__"}
    for height, part in enumerate(ENGINE_FROM_THE_BOTTOM):
        allowed = set(ENGINE_FROM_THE_BOTTOM[: height + 1]) - ENGINE_KEPT_APART.get(part, set())
        assert {name.split(".")[0] for name in engine_imports_of(part)} <= allowed, part


@pytest.mark.parametrize("part", ["program", "passes", "targets/c"])
def test_programs_and_native_backends_know_no_jaxpr(part):
    assert not [name for name in engine_imports_of(part) if name.startswith("graph") and ".reach." not in name]


def test_importing_loads_no_extra_and_changes_no_setting():
    script = """
import sys, jax, optax
settings, modules = dict(jax.config.values), set(sys.modules)
import funcrnn
assert dict(jax.config.values) == settings
extras = {"matplotlib", "onnx", "h5py", "torch", "keras", "flax", "equinox", "haiku", "funcrnn.engine.targets.cuda"}
extras |= {"jax.extend"}  # no extra, but slow
assert not extras & (set(sys.modules) - modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused if the import has started a backend
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)


# From the top down. A part may import the levels below its own, so one foreign world never knows another.
INTEROP_LEVELS = [
    {"__init__"},
    {"load", "export"},
    {"formats"},
    {"torch", "keras", "onnx", "transformers", "audio", "c", "jax_libraries"},
    {"network"},
    {"files"},
    {"errors"},
]


@pytest.mark.parametrize("part", sorted({path.stem for path in PACKAGE.glob("interop/[!.]*")} - {"__pycache__"}))
def test_imports_inside_interop_go_down(part):
    (level,) = (index for index, parts in enumerate(INTEROP_LEVELS) if part in parts)
    imported = {name.split(".")[2] for name in imports_of(f"interop/{part}") if name.startswith("funcrnn.interop.")}
    assert imported - {part} <= set().union(*INTEROP_LEVELS[level + 1 :])


def test_each_class_name_occurs_once():
    trees = (ast.parse(source.read_text("utf-8")) for source in PACKAGE.rglob("*.py"))
    names = collections.Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
