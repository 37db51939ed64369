"""What generated code needs of the machine: a compiler, a cache, the cores, and the native library that runs it."""

import sys

from funcrnn.engine.runtime import installed, loader

# At import, because a compiled program can come from a file or a cache, and run in a process that traces nothing.
for _room in installed.TARGETS:
    installed.register(_room)
if sys.platform != "linux":
    loader.choose_folder()
