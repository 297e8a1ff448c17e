"""Runs the examples in the manual. Blocks with no language need other machines, and are left to tests/machines."""

import contextlib
import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, run

from cluster import Cluster
from cluster.scenario.scenario import STEP_KINDS, Scenario
from cluster.topology.fields import fields_of

pytestmark = pytest.mark.docs
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# Their examples build on each other, or on a cluster that is there already.
TESTED_APART = ("tutorial", "api")


def blocks(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        if page.stem not in TESTED_APART
        for number, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))
    ]


@pytest.mark.parametrize("source", blocks("python"))
def test_python(source, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    if "def test_" in source:
        (tmp_path / "test_example.py").write_text(source)
        (tmp_path / "configs").symlink_to(ROOT / "configs")
        run([sys.executable, "-m", "pytest", "-q", "test_example.py"], cwd=tmp_path)
    else:
        exec(compile(source, "example", "exec"), {"__name__": "example"})


FAULT_VERBS = re.compile(r"c\.(pause|partition|fail_graph_pass)\(")


@pytest.mark.parametrize("source", [block for block in blocks("python") if FAULT_VERBS.search(block.values[0])])
def test_example_fails_if_its_fault_does_nothing(source, monkeypatch):
    monkeypatch.setattr(Cluster, "_inject", lambda *_, **_fields: contextlib.nullcontext())
    with pytest.raises(AssertionError):
        exec(compile(source, "example", "exec"), {"__name__": "example"})


@pytest.mark.parametrize("script", blocks("sh"))
def test_shell(script, tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    run(["sh", "-ec", script], cwd=ROOT, env=os.environ | {"PATH": path, "TMPDIR": str(tmp_path)})


@pytest.mark.parametrize("text", blocks("yaml"))
def test_yaml(text, tmp_path):
    from cluster.events import History
    from cluster.scenario.runner import run_scenario

    (path := tmp_path / "example.yaml").write_text(text)
    scenario = Scenario.load(str(path))
    assert scenario.config.hosts or run_scenario(scenario, History())


def test_links_lead_somewhere():
    for page in PAGES:
        for target, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / (target or page.name)
            assert linked.exists(), (page, target)
            if heading:
                titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
                assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
                    page,
                    heading,
                )


def test_troubleshooting_quotes_real_messages():
    # Without the seams between the parts of a long string.
    source = re.sub(
        r'"\s*\n\s*f?"',
        "",
        "".join(path.read_text() for path in [*ROOT.glob("cluster/**/*.py"), ROOT / "tfcluster_pytest.py"]),
    )
    quoted = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    # Two of Python's own, and one that is put together from parts.
    assert [message for message in quoted if message not in source] == [
        "No module named 'tfcluster'",
        "has no attribute '_tf_api_names'",
        "had already finished when",
    ]


def test_every_step_and_key_is_listed():
    lines = (ROOT / "docs/scenarios.md").read_text().splitlines()
    for verb, kind in STEP_KINDS.items():
        (line,) = [line for line in lines if line.startswith("| `") and f"`{verb}`" in line.split("|")[1]]
        assert [key for key in fields_of(kind) if key not in line] == [], verb


def test_behaviours_that_differ_are_listed():
    source = "".join(path.read_text() for path in (ROOT / "tests/client/behaviours").glob("test_*.py"))
    rows = dict(re.findall(r'@row\("([\w-]+)"(, differs=True)?\)', source))
    table = re.findall(r"^\| .*", (ROOT / "docs/behaviours.md").read_text(), re.M)[1:]
    assert (len(rows), len(table)) == (67, len([name for name, differs in rows.items() if differs]))
