import os
import re

import pytest
import reference
from support import ROOT

import cluster

pytestmark = pytest.mark.docs
EXAMPLES = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/api.md").read_text(), re.S | re.M)


def test_generated_pages_are_up_to_date():
    """Generating them also fails for a public name that has no docstring."""
    for file, text in reference.pages().items():
        assert (ROOT / "docs" / file).read_text("utf-8") == text, "run: make reference"


@pytest.mark.tf_cluster({"worker": 2, "ps": 1})
@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_examples_in_docstrings(example, tf_cluster):
    exported = {name: getattr(cluster, name) for name in cluster.__all__}
    assert "assert " in example
    exec(example, exported | {"cluster": tf_cluster, "client": tf_cluster.connect(), "os": os})
