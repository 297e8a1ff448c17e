"""What TensorFlow's own tests expect of an eager cluster, one test for each behaviour, under its id."""

import functools

import pytest


def row(name, differs=False):
    """A row that `differs` pins what happens instead, and has a line in docs/behaviours.md."""
    return pytest.mark.parametrize((), [()], ids=[name])


def peers(start, count, job="worker", **options):
    """One job of `count` tasks, of which task 0 is the client."""
    cluster = start({job: dict.fromkeys(range(1, count))})
    return cluster, cluster.connect(name=f"{job}:0", **options)


def workers(start, count, **options):
    return start({"worker": count}).connect(**options)


def matmul_function(client, task=None):
    return client.function(functools.partial(client.op, "MatMul", task=task))
