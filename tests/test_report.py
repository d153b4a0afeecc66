"""Reports in a real browser."""

import os
import shutil

import numpy as np
import pytest

import cases
import helpers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def open_page():
    """Opens a file, and returns the page after checking that it logged and fetched nothing."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("Debian's chromium is not installed")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags, chromium_sandbox=os.geteuid() != 0)

        def opened(path):
            page, events = browser.new_page(viewport={"width": 1100, "height": 800}), []
            for kind in ("console", "pageerror", "dialog"):
                page.on(kind, lambda event: events.append(str(event)))
            page.on(
                "request",
                lambda request: request.url.startswith(("data:", path.as_uri())) or events.append(request.url),
            )
            page.goto(path.as_uri())
            assert events == []
            assert page.evaluate("document.documentElement.scrollWidth") <= 1100
            return page

        yield opened
        browser.close()


@pytest.mark.parametrize("job", cases.JOBS)
def test_a_report_opens_offline_with_its_sentences_and_plots(open_page, prepared, job):
    page = open_page(prepared(job).result.folder / "report.html")
    assert "No row left a site" in page.locator("section").first.inner_text()
    assert page.locator("figure svg").count() >= 4


def test_users_text_stays_text(open_page, tmp_path):
    names = {
        "age": "<script>alert(1)</script>",
        "dose": "cost in $ or $\\x",
        "pulse": "心拍数",
        "outcome": "<b>out</b>",
    }
    rows = helpers.patients(600).rename(columns=names)
    rows["ward"] = np.where(rows["ward"] == "east", '<img src="http://127.0.0.1:9/x">', "</svg>&amp;")
    result = helpers.run(
        tmp_path,
        [rows[:300], rows[300:]],
        f"data.target={names['outcome']}",
        "report.subgroup=ward",
        *helpers.QUICK,
        draw=True,
    )
    page = open_page(result.folder / "report.html")
    assert page.locator("script, img").count() == 0
    assert page.locator("h1").inner_text().endswith("<b>out</b>")
    assert {names["age"], names["dose"], names["pulse"]} <= set(page.locator("svg text").all_text_contents())
    assert "ward: </svg>&amp;" in page.locator("td").all_inner_texts()
