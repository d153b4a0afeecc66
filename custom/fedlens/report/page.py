"""A report as data, and as one HTML file that opens offline. Everything but our own drawings is escaped."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import jinja2

REPORT = "report.html"
_SITE_SLOT = "<!-- a site's own figures -->"


@dataclass(frozen=True)
class Plot:
    svg: str
    caption: str
    wide: bool = False


@dataclass(frozen=True)
class Grid:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric_from: int | None = 1  # the first column that is aligned as numbers
    folded: str = ""  # a label under which the table starts closed
    notes: bool = False  # whether the first column's cells have a note on their second line


Block = str | Grid | Sequence[Plot]


class Chapter:
    def __init__(self, title: str, *blocks: Block) -> None:
        self.title, self.blocks = title, blocks

    @property
    def anchor(self) -> str:
        return re.sub(r"\W+", "-", self.title.lower())


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    opening: Sequence[str]
    chapters: Sequence[Chapter]
    headline: Sequence[tuple[str, str, str]] = ()  # a label, a figure, and a line below it
    warnings: Sequence[str] = ()


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("fedlens.report", ".")
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )


def render(page: Page) -> bytes:
    return _templates().get_template("page.html").render(page=page, site_slot=_SITE_SLOT).encode()


def with_site_chapter(report: bytes, chapter: Chapter) -> bytes:
    """Return a site's own copy. No user's text can pose as the slot, since its angle brackets would be escaped."""
    own = _templates().get_template("chapter.html").render(chapter=chapter, own=True)
    return report.replace(_SITE_SLOT.encode(), own.encode(), 1)
