"""The ways to run a loop. None of them knows how a step was traced."""

from funcrnn.engine.backends import installed

# At import, because a compiled program can come from a file or a cache, and run in a process that traces nothing.
for _room in installed.TARGETS:
    installed.register(_room)
