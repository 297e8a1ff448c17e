import json
import os
import pty
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from support import CLI, cli, write

HOSTILE = "<script>alert(1)</script>&\"'\x1b[2J\x00"


@pytest.fixture(scope="module")
def failed_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    steps = [
        {
            "function": {
                "name": "f",
                "steps": [{"op": {"name": "x", "type": "Timestamp", "task": "ps:0"}}],
                "outputs": ["x"],
            }
        },
        {"tensor": {"name": HOSTILE, "value": 1, "task": "worker:0"}},
        {"kill": "worker:0"},
        {"fail_graph_pass": {"task": "ps:0", "message": HOSTILE}},
        {"call": {"function": "f"}},
        {"restart": "worker:0"},
    ]
    path = write(
        folder / "<b>.json", json.dumps({"cluster": {"jobs": {"worker": 1, "ps": 1}}, "steps": steps}, indent=1)
    )
    return folder, cli(
        "run", path, "--json", "--junit", folder / "out/junit.xml", "--report", folder / "page.html", status=1
    )


def test_json(failed_run):
    document = json.loads(failed_run[1].stdout)
    (scenario,) = document["scenarios"]
    assert (document["ok"], [step["ok"] for step in scenario["steps"]]) == (False, [True] * 4 + [False])
    assert scenario["steps"][-1]["failure"]["got"] == "INTERNAL"
    assert [event.get("change") for event in scenario["events"]] == ["started", "started", "killed", None]


def test_junit(failed_run):
    suite = ElementTree.parse(failed_run[0] / "out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), len(suite.findall("testcase"))) == ("5", "1", 5)
    assert "<script>alert(1)</script>" in suite.find("testcase/failure").text


def test_terminal_gets_no_control_characters(failed_run):
    assert "\\x1b[2J" in failed_run[1].stderr
    assert "\x1b" not in failed_run[1].stderr


def test_page_is_self_contained_and_text_stays_text(failed_run):
    tags, classes, text = [], set(), []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            classes.add(dict(attributes).get("class"))
            assert all(name != "src" and (name != "href" or value.startswith("#")) for name, value in attributes)

        def handle_data(self, data):
            text.append(data)

    Page().feed((failed_run[0] / "page.html").read_text())
    assert tags.count("script") == 1
    assert {"step", "failed", "dead", "fault", "running"} <= classes
    assert {"worker:0", "ps:0", "Log of ps:0"} <= set(text)
    assert "graph pass fails on ps:0" in "".join(text)
    assert "<b>.json" in "".join(text)


def test_terminal_shows_a_live_line(tmp_path):
    path = write(tmp_path / "slow.yaml", "cluster: {jobs: {worker: 1}}\nsteps: [sleep: 1s]")
    ours, theirs = pty.openpty()
    subprocess.run([*CLI, "run", path], stderr=theirs, stdout=subprocess.DEVNULL, check=True, timeout=100)
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert "[1/1] sleep 1s" in shown
    assert shown.endswith("\r\x1b[K")


def test_report_never_overwrites_its_scenario(tmp_path):
    path = write(tmp_path / "s.yaml", "cluster: {jobs: {worker: 1}}\nsteps: [sleep: 0]")
    assert "overwritten" in cli("run", path, "--report", path, status=2).stderr
