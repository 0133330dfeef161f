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
from tests.jobs.test_endings import PRELUDE, report, summary_of

pytestmark = pytest.mark.engines

TOKEN = "a token for the page"
HOSTILE = '<img src=x onerror="document.title=1">'
WIDTHS = {"phone": (390, 800), "desktop": (1280, 900)}
LOSS = ".chart[aria-label=Loss]"
WATCHED = Path(__file__).parents[1] / "scripts" / "watched.py"
STRAGGLERS_CONTRAST = """() => {
  const name = document.querySelector(".steps .name");
  name.classList.add("straggler");
  const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  const [a, b] = [getComputedStyle(name).color, getComputedStyle(name.closest("section")).backgroundColor].map((text) =>
    text.match(/\\d+/g).reduce((sum, value, i) => sum + [0.2126, 0.7152, 0.0722][i] * linear(value / 255), 0.05));
  return Math.max(a / b, b / a);
}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-sandbox"])


@pytest.fixture
def page(browser, monkeypatch):
    monkeypatch.setenv("PSSERVER_TOKEN", TOKEN)
    with browser.new_context(http_credentials={"username": "", "password": TOKEN}, has_touch=True) as context:
        page, complaints = context.new_page(), []
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: "Content Security" in message.text and complaints.append(message.text))
        yield page
        assert complaints == []


def follow(page, daemon):
    """Opens the page, and returns once the ps knows that it is being watched."""
    with page.expect_response(lambda response: "x-following" in response.request.headers):
        page.goto(re.search(r"the page is at (\S+/)", daemon.output)[1])


def launch(daemons, *arguments, token=TOKEN):
    (daemons.folder / "secret").write_text(token)
    flags = ("--workers=1", "--out=out", "--token-file=secret")
    return daemons.start("psctl", "run", *flags, *arguments).expect("the page is at").expect("to look inside")


def open_report(page, out):
    report(out)
    page.goto((out / "report.html").as_uri())


def assert_report_agrees(page, out, stage):
    """Compares the page of a job that has ended with its report, which it opens beside it."""
    shown = [page.inner_text(place) for place in ("#health", ".progress", "#diagnosis", ".charts + section")]
    with page.context.new_page() as beside:
        open_report(beside, out)
        assert [
            beside.inner_text(place) for place in ("#health", ".progress", "#diagnosis", ".charts + section")
        ] == shown
        assert beside.title() == page.title()
        look(beside, f"{stage}-report")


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
    ps = daemons.ps(*flags, "--http-port", port).expect("listening on")
    page.goto(f"http://127.0.0.1:{port}/")
    assert "waiting for workers" in page.inner_text("#state")
    look(page, "waiting")

    page.locator("h1").select_text()
    workers = [daemons.worker(ps, index) for index in range(2)]
    page.locator(".steps .bar").nth(1).wait_for()
    assert page.evaluate("getSelection().toString()") == "mlp on digits"
    assert re.search(r"epoch\s+\d+ of 99999", page.inner_text(".progress"))
    assert re.search(r"helps\tshare\twaits.*\tyes\t\d+%\t\d+%", page.inner_text(".scroll"), re.DOTALL)
    says(page, "#health", "healthy")
    page.set_viewport_size({"width": 320, "height": 800})
    helps = page.locator(".scroll th", has_text="helps").bounding_box()
    assert helps["x"] + helps["width"] < 320
    assert page.evaluate(STRAGGLERS_CONTRAST) >= 4.5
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
    with page.context.new_page() as beside:
        open_report(beside, ps.out)
        assert beside.inner_text("#health.bad").lower().startswith("the ps crashed")
        look(beside, "crashed-report")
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
    open_report(page, ps.out)
    assert re.match(r"stopped .* 20\d\d-\d\d-\d\d", page.inner_text("#state"))
    assert page.locator(f"{LOSS} canvas").count() == 1
    assert re.search("fastest worker alone|one alone may be as fast", page.inner_text("#diagnosis"))
    look(page, "report")


def test_job_that_ends_is_no_crash_and_its_report_warns_of_a_relapse(page, daemons):
    flags = ("--model=sparse", "--epochs=30", "--exit-when-done", "--http-port=0")
    ps = daemons.ps(*flags).expect("listening on")
    follow(page, ps)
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
    open_report(page, ps.out)
    assert "the model was better after epoch" in page.inner_text("#health.warned")
    look(page, "relapse")


def test_script_is_followed_through_its_calls_a_stop_a_new_token_and_a_hung_callback(page, daemons, tmp_path):
    out, flags = tmp_path / "out", (f"--http-port={free_address().port}", "--progress-timeout=3", WATCHED)
    follow(page, launcher := launch(daemons, *flags))
    assert page.title() == "running: watched.py"
    says(page, "#health.good", "running its own code, before its first call of fit")
    look(page, "script-before")

    (tmp_path / "first").touch()
    says(page, "#health.good", "running its own code, after call 1 of fit")
    first = [
        "1",
        "4 of 25",
        "EarlyStopping stopped it; it returned the weights of epoch 2",
        "test loss 0.0039, test mae 0.0625",
    ]
    assert page.locator("#calls td").all_inner_texts() == first
    assert re.search(r"test mae\s+0.0625", page.inner_text(".progress"))
    look(page, "script-between")

    assert run("psctl", "stop", "--cluster-spec", out / "cluster.json").returncode == 0
    says(page, "#gone:visible", "The job has stopped")
    assert (launcher.wait(), summary_of(out)["outcome"], summary_of(out)["test_mae"]) == (1, "stopped", 0.0625)
    assert_report_agrees(page, out, "script-stopped")

    (tmp_path / "second").touch()
    launcher = launch(daemons, *flags, token="another token")
    says(page, "#locked:visible", "a new token")
    look(page, "script-locked")
    page.context.set_extra_http_headers({"Authorization": "Bearer another token"})
    page.reload()
    says(page, "#health.bad", re.compile(r"worker-0 has been in the callback Upload.on_epoch_end .* at watched.py:\d+"))
    look(page, "script-hung")

    (tmp_path / "uploaded").touch()
    says(page, "#gone:visible", "The job has finished")
    assert (launcher.wait(), summary_of(out)["outcome"], rows(page)) == (0, "finished", [["worker-0", "left"]])
    second = ["2", "3 of 3", "it ran all its epochs", "test loss 0.1250, test mse 0.0156"]
    *cells, _, ending, _ = page.locator("#calls td").all_inner_texts()
    assert (cells, ending) == ([*first, *second, "3"], "it diverged")
    says(page, "#health.warned", "call 3 of fit diverged by epoch")
    launcher.expect("warning: call 3 of fit diverged")
    charts = [chart.get_attribute("aria-label") for chart in page.locator(".chart:has(canvas)").all()]
    assert charts[:4] == ["Loss, call 1", "Test mae, call 1", "Loss, call 2", "Test mse, call 2"]
    assert re.search(r"calls\s+3\s+epochs\s+(9|10)\b", figures := page.inner_text(".progress"))
    assert re.search(r"samples/s\s+(\S+)", figures)[1] == re.search(r"\((\S+) samples/s\)", launcher.output)[1]
    assert_report_agrees(page, out, "script-finished")

    ps = daemons.ps("--model=none", out=out).expect("listening on")  # as one would to ask it for predictions
    ps.signal(signal.SIGTERM)
    assert (ps.wait(), summary_of(out)["outcome"]) == (0, "finished")


def test_script_that_raises_has_failed(page, daemons, tmp_path):
    (tmp_path / "job.py").write_text(f"{PRELUDE}await_file('go')\nraise ValueError({HOSTILE!r})")
    follow(page, launcher := launch(daemons, "--http-port=0", "job.py"))
    (tmp_path / "go").touch()
    says(page, "#gone:visible", "The job has failed")
    assert page.text_content("#health.bad") == f"the job failed: job.py failed in worker-0: ValueError: {HOSTILE}"
    assert (launcher.wait(), summary_of(tmp_path / "out")["outcome"]) == (1, "failed")
    look(page, "failed")
    assert_report_agrees(page, tmp_path / "out", "failed")


def test_job_that_diverges_says_so(page, daemons):
    ps = daemons.ps("--model=sparse", "--task=regression", "--optimizer=sgd", "--learning-rate=9", "--http-port=0")
    follow(page, ps.expect("listening on"))
    assert daemons.worker(ps, 0, "--model=sparse").wait() == 1
    ps.signal(signal.SIGTERM)
    says(page, "#gone:visible", "The job has diverged")
    verdict, cause = page.locator("#health.bad p").all_text_contents()
    assert (verdict, cause.startswith("worker-0: training diverged")) == ("the job diverged", True)
    assert (ps.wait(), summary_of(ps.out)["outcome"]) == (1, "failed")
    assert_report_agrees(page, ps.out, "diverged")
