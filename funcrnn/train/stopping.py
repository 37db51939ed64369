"""Ctrl-C and SIGTERM, held back until a run is between two steps and has saved."""

from __future__ import annotations

import itertools
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.experimental import multihost_utils

# JAX agrees on one number at which all processes stop, so the count must go on from one run to the next.
_steps_of_this_process = itertools.count()


class StopSignals:
    """While entered, notes the first Ctrl-C and, if the run `saves`, SIGTERM. A second Ctrl-C is raised as usual.

    `shared` says that other processes take part, so that this one may stop only when they do.
    """

    def __init__(self, *, saves: bool, shared: bool) -> None:
        self.reason: str | None = None
        self._saves, self._shared, self._waiting = saves, shared, False
        self._jax_has_sigterm = jax.distributed.is_initialized() and jax.config.values["jax_enable_preemption_service"]
        self._replaced: dict[int, Any] = {}

    def __enter__(self) -> StopSignals:
        if threading.current_thread() is threading.main_thread():
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self._replaced[signal.SIGINT] = signal.signal(signal.SIGINT, self._on_ctrl_c)
            if (
                self._saves
                and not self._jax_has_sigterm
                and signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN)
            ):
                self._replaced[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._on_sigterm)
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler)

    def due_after_step(self) -> bool:
        """Whether to stop now. Every process must ask once after each step."""
        if self._saves and self._jax_has_sigterm:  # noqa: SIM102
            if multihost_utils.reached_preemption_sync_point(next(_steps_of_this_process)):
                self.reason = "terminated"
                return True
        return self.reason is not None and not self._shared

    def watching(self, batches: Iterable[Any]) -> Iterator[Any]:
        """`batches`, broken off by SIGTERM: the time to save would not outlast a stuck loader or a long validation."""
        source = iter(batches)
        while True:
            try:
                self._waiting = not self._shared
                self._break_off()
                batch = next(source)
            except StopIteration:
                return
            finally:
                self._waiting = False
            yield batch

    def pass_on(self) -> None:
        """Lets a SIGTERM that was held back take effect: the program's own handler runs, or else the process exits."""
        if self.reason == "terminated":
            if not callable(handler := signal.getsignal(signal.SIGTERM)):
                raise SystemExit(128 + signal.SIGTERM)
            handler(signal.SIGTERM, None)

    def _on_ctrl_c(self, *_: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.reason = self.reason or "interrupted"

    def _on_sigterm(self, *_: Any) -> None:
        self.reason = "terminated"
        self._break_off()

    def _break_off(self) -> None:
        if self._waiting and self.reason == "terminated":
            self._waiting = False
            raise KeyboardInterrupt
