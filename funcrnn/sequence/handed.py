"""Keeps track of finals (see `funcrnn.retiming`) across a layer of the user's, which computes on plain arrays."""

from __future__ import annotations

from typing import Any, NoReturn

import jax

from funcrnn.cell import PyTree
from funcrnn.retiming import Steps, finals_on, has_final, steps_of, unmarked, with_final_passed_on, without_final


class Handed:
    """The sequences that one layer has received, as its inputs or from its members, with the finals taken off.

    An array that it hands back untouched gets its final again. Of one that it has computed, it cannot be told whether
    each step was treated alike. So if the latest sequence had a final, `last` refuses the result.
    """

    def __init__(self) -> None:
        self._received: list[Any] = []
        self._latest_has_final = False
        self._has_run_member = False

    def without_finals(self, ys: PyTree, *, are_inputs: bool = False) -> PyTree:
        self._has_run_member = not are_inputs
        self._latest_has_final = has_final(ys)
        if self._received or self._latest_has_final:
            self._received += jax.tree.leaves(ys)
        return without_final(ys)

    def with_finals(self, ys: PyTree, *, is_recurrent: bool = False) -> PyTree:
        """A layer that `is_recurrent` by its own code has read all of its inputs at its last step."""
        is_unknown = self._latest_has_final and (self._has_run_member or not is_recurrent)

        def marked(y: Any) -> Any:
            for received in self._received:
                if unmarked(received) is unmarked(y):
                    return finals_on(y, received)
            has_time = (steps_of(y) or Steps()).has_time
            return with_final_passed_on(y, _refuse) if is_unknown and has_time and not has_final(y) else y

        return jax.tree.map(marked, ys) if self._received else ys


def _refuse() -> NoReturn:
    raise ValueError(
        "last() takes each direction's final step after `bidirectional` or `reverse`, and cannot follow it through a "
        "layer of your own that computes on the whole sequence. Put `fr.last()` before that computation, or write it "
        "as a function of one step. For the last step in time, use `fr.last(through_layers=False)`."
    )
