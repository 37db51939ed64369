import os

import pytest

from funcrnn.engine.runtime import cores


@pytest.fixture
def on_cores(monkeypatch):
    """Makes loops be planned for so many cores. XLA's pool stays as it is, so some helpers may never come."""

    def plan_for(count):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(count), raising=False)
        monkeypatch.setattr(cores, "cpu_quota", lambda: count)

    return plan_for
