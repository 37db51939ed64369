"""Adds the notebooks to the site, with their saved outputs, and points links to them at those pages."""

import pathlib
import re
from typing import Any

from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

NOTEBOOKS = sorted((pathlib.Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def on_config(config: Any) -> None:
    config.nav.insert(2, {"Notebooks": [f"notebooks/{path.stem}.md" for path in NOTEBOOKS]})


def on_files(files: Files, config: Any) -> None:
    for path in NOTEBOOKS:
        text, resources = MarkdownExporter().from_filename(str(path), {"output_files_dir": path.stem})
        text += f"\n\n[Download this notebook]({path.name})\n"
        contents = {f"{path.stem}.md": text, path.name: path.read_bytes(), **resources["outputs"]}
        for name, content in contents.items():
            files.append(File.generated(config, f"notebooks/{name}", content=content))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\(\.\./(notebooks/\w+)\.ipynb\)", r"](\1.md)", markdown)
