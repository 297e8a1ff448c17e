"""The report in a real browser. With SCREENSHOTS set to a folder, it keeps a picture of each page."""

import json
import os
import shutil

import pytest
from support import CONFIGS, cli, write

pytestmark = [pytest.mark.browser, pytest.mark.timeout(300)]
HEIGHT = 900
HOSTILE = '"><img src=x onerror=alert(1)></script><script>alert(2)</script>'
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture
def report_of(tmp_path, request):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page, trouble = browser.new_page(viewport={"width": 1400, "height": HEIGHT}), []
        for kind in ("pageerror", "dialog", "console"):
            page.on(kind, lambda what: trouble.append(what))
        page.on("request", lambda fetch: fetch.is_navigation_request() or trouble.append(fetch.url))

        def run_and_open(verb, *arguments, status=0):
            cli(verb, "--report", tmp_path / "report.html", *arguments, status=status)
            page.goto((tmp_path / "report.html").as_uri())
            page.wait_for_selector(".axis span")
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=f"{folder}/{request.node.name}.png")
            chart = page.locator(".chart").bounding_box()
            assert chart["y"] + chart["height"] <= HEIGHT and page.evaluate("document.body.scrollWidth <= innerWidth")
            return page

        yield run_and_open
        browser.close()
    assert trouble == []


def scenario(tmp_path, jobs, steps):
    return write(tmp_path / "scenario.json", json.dumps({"cluster": {"jobs": jobs}, "steps": steps}))


def tip_of(page, element):
    element.hover(force=True)
    return page.locator("#tip").inner_text()


def test_a_passed_run_with_faults_that_overlap_and_tensors_that_move(report_of, tmp_path):
    steps = [
        {"op": {"name": "x", "type": "Fill", "inputs": [[500, 1000], 1.0], "task": "worker:0"}},
        {"delay": {"source": "worker:0", "target": "worker:1", "seconds": "50ms"}},
        {"limit_bandwidth": {"source": "worker:0", "target": "worker:1", "bytes_per_second": 20_000_000}},
        {"copy": {"name": "y", "source": "x", "task": "worker:1"}},
        {"undo": {}},
        {"copy": {"name": "z", "source": "y", "task": "ps:0"}},
    ]
    page = report_of("run", scenario(tmp_path, {"worker": 2, "ps": 1}, steps), "--trace", tmp_path / "trace.json")
    faults = [fault.bounding_box() for fault in page.locator(".lane .fault").all()]
    assert len({fault["y"] for fault in faults}) == len(faults) == 4
    arrows = page.locator(".lanes line")
    assert arrows.count() == 2
    # The middle of a slanting arrow's box need not be on the arrow.
    page.locator('line[data-tip*="from worker:0"]').dispatch_event("mousemove")
    assert "2.0 MB from worker:0 to worker:1" in page.locator("#tip").inner_text()
    assert "2.0 MB" in page.locator(".links tr").nth(1).inner_text()


def test_a_failed_run_whose_text_stays_text(report_of, tmp_path):
    steps = [
        {"tensor": {"name": HOSTILE, "value": 1, "task": "worker:0"}},
        {"kill": "worker:1"},
        {"sleep": "50ms"},
        {"expect": {"name": HOSTILE, "value": 2}},
    ]
    page = report_of("run", scenario(tmp_path, {"worker": 2}, steps), status=1)
    assert page.locator("img").count() == 0 and HOSTILE in page.locator(".steps").inner_text()
    assert "wanted: 2" in tip_of(page, page.locator(".lane .failed").first)
    page.locator(".lane .failed").first.click()
    assert "failed" in page.locator("tr:target").inner_text()


def test_a_restarted_program(report_of, tmp_path):
    program = [CONFIGS / "programs/mirrored.py", "--checkpoints", tmp_path / "saved", "--crash-at", 12, "--pause", 0.05]
    page = report_of("launch", "-j", "worker=2", "--max-restarts", 1, "--trace", tmp_path / "trace.json", *program)
    attempts = page.locator(".lane .running")
    assert sorted(attempts.all_inner_texts()) == ["attempt 0"] * 2 + ["attempt 1"] * 2
    assert "restart 1 of 1" in tip_of(page, page.locator(".lane .remark").last)
    attempts.first.click(position={"x": 5, "y": 5})
    assert "step 5" in page.locator("pre:target").inner_text()


def test_64_tasks_fit_on_the_first_screen(report_of, tmp_path):
    steps = [{"tensor": {"name": "x", "value": 1, "task": "worker:0"}}]
    steps += [{"copy": {"name": "x", "source": "x", "task": f"worker:{index}"}} for index in range(1, 64)]
    steps += [{"kill": "worker:40"}, {"pause": "worker:9"}, {"sleep": "50ms"}]
    page = report_of("run", scenario(tmp_path, {"worker": 64}, steps), "--trace", tmp_path / "trace.json")
    assert page.locator(".names b").last.inner_text() == "worker:63"
    assert page.locator(".lane").last.bounding_box()["y"] < HEIGHT and page.locator(".lanes line").count() == 63


def test_one_of_10000_steps_can_be_zoomed_in_on(report_of, tmp_path):
    steps = [{"op": {"name": "t", "type": "Timestamp", "task": f"worker:{number % 2}"}} for number in range(10_000)]
    page = report_of("run", scenario(tmp_path, {"worker": 2}, steps))
    step = page.locator('.lane a[href="#step-0-5000"]').first
    box = step.bounding_box()
    page.mouse.move(box["x"], box["y"] + 4)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -2000)
    page.keyboard.up("Control")
    page.wait_for_function("() => document.querySelector('.plot').clientWidth > 100000")
    assert step.bounding_box()["width"] > 5 and abs(step.bounding_box()["x"] - box["x"]) < 1400
    assert tip_of(page, step).startswith("5000: op")
    page.get_by_role("button", name="fit").click()
    assert step.bounding_box()["width"] == box["width"]
