"""The Python blocks of each page run, in order and with no DataWarning, and its links work."""

import os
import re
import sys
import types
import warnings
from pathlib import Path

import pytest

import seekloader
from tests.support.ranks import run_apart

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", PROJECT / "CONTRIBUTING.md", *sorted(PROJECT.glob("docs/*.md"))]


def blocks(page, language):
    text = page.read_text()
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    # The blank lines make a traceback's line numbers those of the page.
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


def name(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_the_python_blocks_run(page, tmp_path):
    def run():
        os.chdir(tmp_path)
        warnings.simplefilter("error", seekloader.DataWarning)
        script = sys.modules["__main__"] = types.ModuleType("__main__")
        for block in blocks(page, "python"):
            exec(compile(block, str(page), "exec"), vars(script))
        return True

    assert run_apart(run)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_and_fragments_are_sound(page):
    for block in blocks(page, "py"):
        compile(block, str(page), "exec")
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_readme_leads_to_every_page_and_the_reference_names_every_export():
    readme, reference = PAGES[0].read_text(), (PROJECT / "docs" / "reference.md").read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in seekloader.__all__ if f"`{name}" not in reference] == []
