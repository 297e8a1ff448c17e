"""Every worker ends with the weights, logs and predictions of one process."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest

import cluster

# Read as text, so that this process need not import Keras.
NAMES = re.findall(r"^@case\ndef (\w+)", Path(__file__).with_name("keras_cases.py").read_text(), re.M)
QUICK = ["uneven_batches_and_validation", "batch_normalization", "random_layers", "callbacks_and_files"]
SHAPES = {"alone": {"worker": 1}, "two": {"worker": 2}, "three": {"chief": 1, "worker": 2}}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    def run_all(*arguments):
        import keras_cases

        return keras_cases.run_all(*arguments)

    @functools.cache
    def launch(shape, *names):
        folder = str(tmp_path_factory.mktemp(shape))
        return cluster.launch(run_all, SHAPES[shape], [names, folder, shape != "alone"], timeout=500)

    return launch


def assert_same(found, wanted, path):
    assert not isinstance(found, str), found
    assert not isinstance(wanted, str), wanted
    if isinstance(wanted, np.ndarray):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5, err_msg=path, strict=True)
    else:
        keys = list(wanted) if isinstance(wanted, dict) else range(len(wanted))
        assert len(found) == len(wanted), path
        for key in keys:
            assert_same(found[key], wanted[key], f"{path}/{key}")


def check(results, shape, name, names):
    [wanted] = results("alone", *names).values()
    for task, cases in results(shape, *names).items():
        found, saw_own_rows = cases[name]
        assert_same(found, wanted[name][0], task)
        assert name.startswith("unshared") or (saw_own_rows and all(saw_own_rows)), saw_own_rows


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.slow
def test_the_commonest(results, name):
    check(results, "two", name, QUICK)


@pytest.mark.keras
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", ["two", "three"])
def test_all(results, shape, name):
    check(results, shape, name, NAMES)
