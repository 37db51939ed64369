"""Runs every example: the Python blocks of each page in order, and the docstrings."""

import doctest
import importlib
import inspect
import pathlib
import re

import pytest

from tests.test_public_api import public_objects

ROOT = pathlib.Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.S | re.M)
FILE = re.compile(r'^```\w+ title="([\w.]+)"\n(.*?)^```$', re.S | re.M)
LIBRARIES_PAGE = ROOT / "docs/libraries.md"  # `make libraries-check` installs what it needs.
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]
SOURCES = [source for source in sorted(ROOT.glob("funcrnn/**/*.py")) if ">>>" in source.read_text("utf-8")]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")


@pytest.mark.parametrize("page", [page for page in PAGES if page != LIBRARIES_PAGE], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page):
    run_examples(page, leaving_out="from dynamax")  # `make libraries-check` runs that example too.


def run_examples(page, leaving_out=None):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for name, content in FILE.findall(text):
        pathlib.Path(name).write_text(content)
    for block in BLOCK.finditer(text):
        if leaving_out and leaving_out in block[1]:
            continue
        at_its_own_lines = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(at_its_own_lines, str(page), "exec", dont_inherit=True), namespace)


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.stem)
def test_the_examples_in_docstrings_give_what_they_show(source):
    module = importlib.import_module(".".join(source.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
    try:
        assert doctest.testmod(module, raise_on_error=True).attempted
    except doctest.DocTestFailure as failure:
        pytest.fail(f"{failure.example.source}gave {failure.got}and not {failure.example.want}")
    except doctest.UnexpectedException as failure:
        raise failure from failure.exc_info[1]  # The cause may be a peer that does not import, which is a skip.


def test_the_source_files_that_the_pages_name_exist():
    files = [path.as_posix() for folder in ("funcrnn", "tests", "benchmarks") for path in (ROOT / folder).rglob("*")]
    text = "\n".join(page.read_text("utf-8") for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))
    named = set(re.findall(r"(?:`|`python )((?:\w+/)+\w+\.(?:py|cc|cuh))\b", text))
    assert named
    assert not {name for name in named if not any(file.endswith(f"/{name}") for file in files)}


def test_every_public_name_is_on_one_page_of_the_reference():
    pages = "\n".join(page.read_text("utf-8") for page in ROOT.glob("docs/api/*.md"))
    # A function that has its module's name is listed as `module.name`.
    listed = [re.sub(r"(\.\w+)\1$", r"\1", name) for name in re.findall(r"^::: funcrnn(\S+)", pages, re.M)]
    public = [name.removeprefix("fr") for name, value in public_objects() if not inspect.ismodule(value)]
    assert sorted(listed) == sorted(public)
