"""The page in headless Chromium. With $SCREENSHOTS set to a folder, each stage is pictured there at two widths."""

import os
import re
import shutil
from pathlib import Path

import pytest

from psserver import Client
from tests.daemons import run

pytestmark = pytest.mark.engines

TOKEN = "a token for the page"
HOSTILE = '<img src=x onerror="document.title=1">'
WIDTHS = {"desktop": (1280, 900), "phone": (390, 800)}


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-sandbox"])
        page = browser.new_page(http_credentials={"username": "", "password": TOKEN})
        page.set_default_timeout(120_000)
        yield page
        browser.close()


def look(page, stage):
    for name, (width, height) in WIDTHS.items():
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{stage}-{name}.png"), full_page=True)


def test_page_follows_a_live_job_and_the_report_shows_the_same(page, daemons, monkeypatch):
    monkeypatch.setenv("PSSERVER_TOKEN", TOKEN)
    ps = daemons.ps("--model", "mlp", "--epochs", 60, "--evaluate-every", 3, "--http-port", 0).expect("listening on")
    complaints, requests = [], set()
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: requests.add(request.url))
    page.goto(url := re.search(r"the page is at (\S+/)", ps.output)[1])
    assert "No worker has joined yet" in page.inner_text("main")
    look(page, "before")

    workers = [daemons.worker(ps, index) for index in range(2)]
    with Client(ps.address, name=HOSTILE):
        page.wait_for_selector(".steps .bar")  # with no reload
    assert HOSTILE in page.inner_text("table")
    assert page.locator("img").count() == 0
    look(page, "during")

    page.wait_for_selector("#state:has-text('finished')")
    assert [worker.wait() for worker in workers] == [0, 0]
    assert page.locator("svg[aria-label=Loss] polyline").count() == 2
    live = page.inner_text("main")
    look(page, "after")
    assert (complaints, requests) == ([], {url})

    assert run("psctl", "stop", "--cluster-spec", ps.address).returncode == 0
    page.wait_for_selector("#lost", state="visible")
    assert run("psctl", "report", ps.out).returncode == 0
    page.goto((ps.out / "report.html").as_uri())
    assert page.inner_text("main") == live
