import os
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from support import ROOT

pytestmark = pytest.mark.docs
COUNT_TASKS = """
import psutil, time
from support import eventually
assert eventually(lambda: sum("fork.server" in str(one.cmdline()) for one in psutil.Process().children(True) if one.status() != "zombie") == 4)
assert list(Out.values())[0] is c and _.numpy().sum() == 56
"""


@pytest.fixture(autouse=True)
def kernel_of_this_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))


def test_the_notebook_runs_in_a_real_kernel():
    notebook = nbformat.read(ROOT / "docs/tour.ipynb", 4)
    nbformat.validate(notebook)
    nbclient.NotebookClient(notebook, timeout=60).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.get("text") or output.data.get("text/html") or output.data["text/plain"] for output in outputs]
    assert "<td>ps:0</td><td>running</td>" in shown[0]
    assert shown[1:3] == [
        "<Tensor float32 (2, 2) on worker:0:\n[[ 6., 12.],\n [12., 26.]]>",
        "array([1., 2.], dtype=float32)",
    ]
    assert "because ps:0 is paused" in shown[3] and "<td>ps:0</td><td>paused</td>" in shown[4]
    assert shown[-1] == "{'worker:0': 2, 'worker:1': 2}"


def test_outputs_of_a_cluster_in_a_list_are_kept():
    sources = [
        "from cluster import Cluster; held = [Cluster({'a': 1})]",
        "held[0]",
        "other = Cluster({'a': 1})",
        "assert Out[2] is held[0]",
    ]
    nbclient.NotebookClient(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), timeout=60
    ).execute()


def test_running_its_first_cell_again_leaks_no_cluster():
    first, second = [
        cell.source for cell in nbformat.read(ROOT / "docs/tour.ipynb", 4).cells if cell.cell_type == "code"
    ][:2]
    cells = [
        nbformat.v4.new_code_cell(source)
        for source in [*[first, second] * 2, "c.pause('ps:0')", "c.tasks", first, second, COUNT_TASKS]
    ]
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=60).execute()
