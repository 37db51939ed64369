"""Pins the public names and signatures. Run this module to add new ones to the list; no line may ever leave it."""

import inspect
import pathlib

import funcrnn as fr

PINNED = pathlib.Path(__file__).with_name("public_api.txt")
PROTOCOL = ("init", "initial_state", "step", "forward", "backward", "draw_noise", "map_members", "over_time")


def public_objects():
    for prefix, module in {"fr": fr, "fr.interop": fr.interop, "fr.testing": fr.testing, "fr.plot": fr.plot}.items():
        yield from ((f"{prefix}.{name}", getattr(module, name)) for name in module.__all__)


def facts():
    """One line for each name, and one for each argument with its position and its default."""
    for name, value in (*public_objects(), *((f"fr.Cell.{method}", getattr(fr.Cell, method)) for method in PROTOCOL)):
        yield name
        for position, argument in enumerate(inspect.signature(value).parameters.values() if callable(value) else ()):
            place = {argument.KEYWORD_ONLY: "", argument.VAR_KEYWORD: "**"}.get(argument.kind, f"{position}: ")
            default = "..." if callable(argument.default) else repr(argument.default)
            yield f"{name}({place}{argument.name}{'' if argument.default is argument.empty else f'={default}'})"


def test_the_public_surface_is_the_pinned_one():
    pinned, actual = set(PINNED.read_text("utf-8").splitlines()), set(facts())
    assert not pinned - actual, "these were released, and must keep working"
    assert not actual - pinned, "pin these with: python -m tests.test_public_api"


def test_every_public_function_has_an_example():
    records = (fr.Batch, fr.Checkpoint, fr.Gradients, fr.LSTMState)
    callables = [(name, value) for name, value in public_objects() if callable(value) and value not in records]
    assert not [name for name, value in callables if ">>>" not in (value.__doc__ or "")]


if __name__ == "__main__":
    known = PINNED.read_text("utf-8").splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*known, *facts()})), "utf-8")
