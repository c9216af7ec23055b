"""The manual's pages, as GitHub reads them."""

import re
import shlex
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def blocks(page):
    """The language, the first line's number and the text of each fenced block."""
    return [(token.info, token.map[0] + 2, token.content) for token in _tokens(page) if token.type == "fence"]


def commands(script):
    """The words of each command in a shell's block. A pipe stays one command."""
    for line in script.replace("\\\n", " ").splitlines():
        for command in line.split(" && "):
            if words := shlex.split(command, comments=True):
                yield words


def links(page):
    for token in _tokens(page):
        for part in (token, *(token.children or ())):
            yield from (part.attrs[name] for name in ("href", "src") if name in part.attrs)
            if part.type.startswith("html"):
                yield from re.findall(r'(?:href|src)="([^"]+)"', part.content)


def anchors(page):
    found = []
    for opening, title in pairwise(_tokens(page)):
        if opening.type == "heading_open":
            text = "".join(part.content for part in title.children)
            found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return {name + f"-{repeat}" * bool(repeat) for name in found for repeat in range(found.count(name))}
