"""Lets the API reference show the docstrings' `>>>` examples as code."""

import re
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            obj.docstring.value = re.sub(r"^>>> .*", "```pycon\n\\g<0>\n```", obj.docstring.value, flags=re.S | re.M)
