"""Every link within the manual leads somewhere, and every page can be found."""

import os
import re

import pytest

from tests.manual.pages import PAGES, ROOT, anchors, links


@pytest.mark.parametrize("page", PAGES)
def test_links_and_their_anchors(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = os.path.normpath(os.path.join(os.path.dirname(page), name)) if name else page
        return (ROOT / target).exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if "://" not in link and not leads_somewhere(link)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {link.partition("#")[0] for link in links("README.md")} == {"README.md"}


def test_pages_that_the_source_names_exist():
    named = {name for path in ROOT.glob("src/**/*.py") for name in re.findall(r"docs/\w+\.md", path.read_text())}
    assert named and named <= set(PAGES)
