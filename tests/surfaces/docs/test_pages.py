"""The Python in README.md and docs/ runs, and their links lead somewhere.

A page's `python` blocks run in order as one module, in a process of their own and an empty folder,
with RETOMA_ADDRESS naming a fresh server. That module is not `__main__`. If it defines `main`, that
is called and awaited; a later block may define `main` again, and each is run after its block.
No worker is started for a page: it starts its own, as in `async with Worker(client, ...)`.
A page's `test_*` functions are called too, if they take no arguments.

A fragment is only compiled, and may use `await` and `return` at its top level. Mark one with this
comment on the line before its fence:

    <!-- fragment -->
"""

import ast
import asyncio
import json
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pytest

import retoma
from tests.support.paths import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(
    r"(?P<marker><!-- fragment -->\s*)?"
    r"^(?P<indent> *)```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    # Padded with empty lines, so that tracebacks give the page's own line numbers.
    code: str
    fragment: bool


def blocks_of(text):
    blocks = []
    for fence in FENCE.finditer(text):
        if fence["language"] in ("python", "py"):
            code = re.sub(rf"(?m)^{fence['indent']}", "", fence["code"])
            padding = "\n" * text.count("\n", 0, fence.start("code"))
            blocks.append(Block(padding + code, bool(fence["marker"])))
    return blocks


def anchors_of(text):
    headings = re.findall(r"(?m)^#+ +(.*)", FENCE.sub("", text))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", prose):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (
            anchor and target.suffix == ".md" and anchor not in anchors_of(target.read_text())
        ):
            broken.append(link)
    return broken


async def run_page(page, address, folder):
    """The exit status and the output."""
    whole = [block.code for block in blocks_of(page.read_text()) if not block.fragment]
    settings = {name: value for name, value in os.environ.items() if "API_KEY" not in name}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, Path(__file__).with_name("run_blocks.py"), page),
        cwd=folder,
        env=settings | {"RETOMA_ADDRESS": address},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        async with asyncio.timeout(55):
            output, _ = await process.communicate(json.dumps(whole).encode())
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return process.returncode, output.decode()


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if any(not b.fragment for b in blocks_of(page.read_text()))])
@pytest.mark.slow
async def test_whole_blocks_run(page, served, tmp_path):
    status, output = await run_page(page, served.main.address, tmp_path)
    assert status == 0, output


@each(PAGES)
def test_fragments_parse(page):
    for block in blocks_of(page.read_text()):
        ast.parse(block.code, str(page))


@each(PAGES)
def test_relative_links_lead_somewhere(page):
    assert broken_links(page) == []


async def test_a_broken_page_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A title\n[a](#a-title) [b](#other) [c](gone.md)\n"
        "```python\nnumber = 0\n```\n"
        "<!-- fragment -->\n```python\nawait never_run()\n```\n"
        "```python\nasync def main():\n    1 / number\n```\n"
    )
    assert broken_links(page) == ["#other", "gone.md"]
    status, output = await run_page(page, "", tmp_path)
    assert status == 1
    assert 'page.md", line 12, in main' in output and "ZeroDivisionError" in output


def test_the_reference_names_all_that_is_exported():
    reference = (ROOT / "docs" / "sdk.md").read_text()
    assert [name for name in retoma.__all__ if not re.search(rf"\b{name}\b", reference)] == []
