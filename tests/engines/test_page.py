"""The page in headless Chromium. With $SCREENSHOTS set to a folder, each state is pictured there four ways."""

import itertools
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from psserver import Client
from psserver.config.addresses import free_address
from tests.daemons import run, until

pytestmark = pytest.mark.engines

TOKEN = "a token for the page"
HOSTILE = '<img src=x onerror="document.title=1">'
WIDTHS = {"phone": (390, 800), "desktop": (1280, 900)}
LOSS = ".chart[aria-label=Loss]"


@pytest.fixture
def page(monkeypatch):
    from playwright.sync_api import sync_playwright

    monkeypatch.setenv("PSSERVER_TOKEN", TOKEN)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-sandbox"])
        page = browser.new_page(http_credentials={"username": "", "password": TOKEN}, has_touch=True)
        page.set_default_timeout(120_000)
        yield page
        browser.close()


def look(page, stage):
    for (name, (width, height)), scheme in itertools.product(WIDTHS.items(), ("dark", "light")):
        page.set_viewport_size({"width": width, "height": height})
        page.emulate_media(color_scheme=scheme)
        page.wait_for_selector("main", state="attached")
        until(lambda width=width: page.evaluate("document.documentElement.scrollWidth") <= width)
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{stage}-{name}-{scheme}.png"), full_page=True)


def says(page, place, words):
    page.locator(place, has_text=words).first.wait_for()


def rows(page):
    return [row.split("\t")[:2] for row in page.inner_text(".scroll table").strip().splitlines()[1:]]


def test_page_tells_the_truth_through_faults_a_restart_and_a_stop(page, daemons):
    port = free_address().port
    flags = (
        "--model=mlp",
        "--epochs=99999",
        "--schedule=constant",
        "--evaluate-every=5",
        "--heartbeat-timeout=3",
        "--checkpoint-every=1",
    )
    ps, complaints = daemons.ps(*flags, "--http-port", port).expect("listening on"), []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: "Content Security" in message.text and complaints.append(message.text))
    page.goto(f"http://127.0.0.1:{port}/")
    assert "waiting for workers" in page.inner_text("#state")
    look(page, "waiting")

    page.locator("h1").select_text()
    workers = [daemons.worker(ps, index) for index in range(2)]
    page.locator(".steps .bar").nth(1).wait_for()
    assert page.evaluate("getSelection().toString()") == "mlp on digits"
    assert re.search(r"epoch\s+\d+ of 99999", page.inner_text(".progress"))
    assert re.search(r"share\twaits\thelps.*\t\d+%\t\d+%\tyes", page.inner_text(".scroll"), re.DOTALL)
    says(page, "#health", "healthy")
    look(page, "training")

    over, values = page.locator(f"{LOSS} .u-over"), page.locator(f"{LOSS} .u-value")
    over.hover()
    assert until(lambda: re.match(r"[\d.]+$", values.nth(1).inner_text()))
    page.mouse.move(0, 0)
    until(lambda: values.nth(0).inner_text() == "\u2013")
    over.tap()
    for _ in range(2):  # the reading outlasts a refresh
        page.wait_for_event("requestfinished")
    assert re.match(r"[\d.]+$", values.nth(1).inner_text())
    page.get_by_label("log scale").check()
    assert page.evaluate(f"plots.get(document.querySelector('{LOSS}')).plot.scales.y.distr") == 3

    workers[0].signal(signal.SIGSTOP)
    says(page, "#events", re.compile(r"\d\d:\d\d:\d\d\s*worker-0 is lost"))
    assert "go to others" in (events := page.inner_text("#events")) and "rounds of" not in events
    says(page, "#health", "training goes on without worker-0")
    look(page, "one-lost")
    for worker in workers:
        worker.kill()
    says(page, "#health.bad", "has stopped moving")
    status = run("psctl", "status", "--cluster-spec", ps.address)
    assert (status.returncode, "stalled" in status.stdout, "compute ms" in status.stdout) == (1, True, True)
    look(page, "stalled")

    ps.kill()
    page.wait_for_selector("#lost", state="visible")
    look(page, "crashed")
    ps = daemons.again(ps)
    workers = [daemons.worker(ps, 0), daemons.worker(ps, 1)]
    page.wait_for_selector("#lost", state="hidden")
    until(lambda: rows(page) == [["worker-0", "active"], ["worker-1", "active"]])
    with Client(ps.address, name=HOSTILE), Client(ps.address, name="worker-1"):
        until(lambda: [name for name, _ in rows(page)] == [HOSTILE, "worker-0", "worker-1", "worker-1 (2)"])
    assert page.locator("img").count() == 0

    assert run("psctl", "stop", "--cluster-spec", ps.address).returncode == 0
    says(page, "#gone:visible", "The job has stopped")
    assert not page.is_visible("#lost")
    look(page, "stopped")
    assert run("psctl", "report", ps.out).returncode == 0
    page.goto((ps.out / "report.html").as_uri())
    assert re.match(r"stopped .* 20\d\d-\d\d-\d\d", page.inner_text("#state"))
    assert (page.locator(f"{LOSS} canvas").count(), complaints) == (1, [])
    look(page, "report")


def test_job_that_ends_is_no_crash_and_its_report_warns_of_a_relapse(page, daemons):
    flags = ("--model=sparse", "--epochs=30", "--exit-when-done", "--http-port=0")
    ps = daemons.ps(*flags).expect("listening on")
    with page.expect_request(lambda request: "x-following" in request.headers):
        page.goto(re.search(r"the page is at (\S+/)", ps.output)[1])
    daemons.worker(ps, 0, "--model=sparse")
    says(page, "#gone:visible", "The job has finished")
    assert (ps.wait(), page.is_visible("#lost")) == (0, False)
    look(page, "finished")

    summary = ps.out / "summary.json"
    worse = re.sub(
        r'^  "test_(loss|accuracy)": .*',
        lambda m: f'  "test_{m[1]}": {9 * (m[1] == "loss")},',
        summary.read_text(),
        flags=re.M,
    )
    summary.write_text(worse)
    assert run("psctl", "report", ps.out).returncode == 0
    page.goto((ps.out / "report.html").as_uri())
    assert "the model was better after epoch" in page.inner_text("#health.warned")
    look(page, "relapse")
