"""Writes to the terminal, where a model's text or a file's name must stay text."""

from __future__ import annotations

import re
import sys


def escaped(string: str) -> str:
    """`string` with the control characters that a terminal would obey written as escapes. Lines and tabs stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", string)


def complain(message: str) -> None:
    print("funcrnn:", escaped(" ".join(message.splitlines())), file=sys.stderr)
