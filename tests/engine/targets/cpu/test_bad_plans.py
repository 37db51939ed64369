"""The native library refuses a plan that does not fit its arrays. `make sanitize` watches what it reads."""

import contextlib

import jax
import numpy as np
import pytest

from funcrnn.engine.runtime import installed
from funcrnn.engine.targets import cpu
from funcrnn.engine.targets.cpu import library
from funcrnn.engine.targets.cpu.translate import Translation
from tests.engine.targets.cpu.programs import RandomProgram

REFUSED = (jax.errors.JaxRuntimeError, ValueError)


@pytest.fixture(scope="module")
def drawn():
    drawn = RandomProgram(np.random.default_rng(4), 3, 4, [5, 18], size=4, masked=True)
    assert drawn.program.next_states and {term.left is None for term in drawn.program.sums} == {True, False}
    return drawn


@pytest.fixture
def call(drawn):
    translation = Translation(drawn.program, drawn.operands)
    return cpu.plan(translation), translation.arguments, translation.results


def execute(words, arguments, results):
    function = jax.jit(lambda arguments: jax.ffi.ffi_call(library.TARGET, results)(*arguments, plan=words))
    return jax.block_until_ready(function(arguments))


def replaced(items, index, item):
    return [*items[:index], item, *items[index + 1 :]]


def test_a_plan_of_the_wrong_length(call):
    words, *arrays = call
    execute(words, *arrays)
    for wrong in (words[:1], words[: len(words) // 2], words[:-1], np.append(words, 0)):
        with pytest.raises(REFUSED, match="refused its plan"):
            execute(wrong, *arrays)


def test_a_result_of_the_wrong_size_or_type(call):
    words, arguments, results = call
    for index, result in enumerate(results):
        short = jax.ShapeDtypeStruct((result.shape[0] - 1, *result.shape[1:]), result.dtype)
        for wrong in (short, jax.ShapeDtypeStruct(result.shape, bool)):
            with pytest.raises(REFUSED, match="refused its plan"):
                execute(words, arguments, replaced(results, index, wrong))


def test_arguments_of_the_wrong_size_type_or_number(call):
    words, arguments, results = call
    for wrong in ([a[:-1] for a in arguments], [a.astype(bool) for a in arguments], arguments[1:], []):
        with pytest.raises(REFUSED, match="refused its plan"):
            execute(words, wrong, results)
    with pytest.raises(REFUSED, match="neither boolean nor floating"):
        execute(words, replaced(arguments, 0, np.zeros(3, np.int32)), results)


def test_a_damaged_word_is_refused_or_harmless(call):
    words, *arrays = call
    rng = np.random.default_rng(0)
    for index in rng.permutation(len(words))[:60]:
        with pytest.raises(REFUSED, match="refused its plan"):
            execute(np.array(replaced(words, index, rng.choice([-2, 1 << 62]))), *arrays)
        with contextlib.suppress(*REFUSED):
            execute(np.array(replaced(words, index, words[index] + rng.choice([-1, 1, 2]))), *arrays)


def test_an_unknown_instruction_set_is_named(call, drawn, monkeypatch):
    monkeypatch.setenv("FUNCRNN_CPU_VECTORS", "mmx")
    with pytest.raises(ValueError, match=r"FUNCRNN_CPU_VECTORS must be one of .* it is 'mmx'"):
        cpu.run(drawn.program, drawn.operands)


def test_a_library_that_does_not_load_is_a_reason_and_not_a_crash(monkeypatch, tmp_path):
    (broken := tmp_path / "library.so").write_text("not a library")
    monkeypatch.setenv("FUNCRNN_CPU_LIBRARY", str(broken))
    monkeypatch.setattr(installed, "register", installed.register.__wrapped__)
    assert "does not load" in library.load.__wrapped__()
