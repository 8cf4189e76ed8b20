"""The links among the manual's pages."""

import re
from pathlib import Path


def _prose(page: Path) -> str:
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def _anchors(page: Path) -> set[str]:
    headings = re.findall(r"(?m)^#+ (.*)", _prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(pages: list[Path]) -> list[str]:
    """Those that name no file, or no heading of that file. Links to the web are not followed."""
    links = [(page, link) for page in pages for link in re.findall(r"\]\((.*?)\)", _prose(page))]
    assert links
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if "://" not in link and not (
            target.exists() and (not anchor or anchor in _anchors(target))
        ):
            broken.append(f"{page.name}: {link}")
    return broken
