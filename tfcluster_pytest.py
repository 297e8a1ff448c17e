"""Fixtures for tests that need a cluster.

pytest loads this module in every project, and one of those may have a `cluster` of its own. So it stands outside the
package, and imports nothing of it until a test asks for a cluster.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from cluster import Cluster

RUNNING = pytest.StashKey[list["Cluster"]]()
_LOG_LINES = 40


def pytest_configure(config: pytest.Config) -> None:
    config.stash[RUNNING] = []
    config.addinivalue_line(
        "markers", "tf_cluster(jobs, **options): what the tf_cluster fixture starts, as for Cluster"
    )


@pytest.fixture(scope="session")
def tf_cluster_factory(pytestconfig: pytest.Config) -> Iterator[Callable[..., Cluster]]:
    """Takes the arguments of Cluster, or a config file's path, and returns a started cluster.

    Use it in `with` inside a fixture of any scope. One that a test itself starts is stopped after that test.
    """
    try:
        from cluster import Cluster, keep_warm
    except ImportError as error:
        raise ImportError(f"{error.path} hides tfcluster's package `cluster`; rename it to use this fixture") from error

    running = pytestconfig.stash[RUNNING]

    def start(jobs: Any = None, **options: Any) -> Cluster:
        make: Any = Cluster.from_file if isinstance(jobs, str | os.PathLike) else Cluster
        cluster: Cluster = make({"worker": 2} if jobs is None else jobs, **options).start()
        running[:] = [*(other for other in running if not other.state.stopped), cluster]
        return cluster

    with keep_warm(load=False), contextlib.ExitStack() as cleanup:
        yield start
        for cluster in running:
            cleanup.callback(cluster.stop)


@pytest.fixture
def tf_cluster(request: pytest.FixtureRequest, tf_cluster_factory: Callable[..., Cluster]) -> Iterator[Cluster]:
    """A started cluster of this test's own: two workers, or what the `tf_cluster` marker says."""
    marker = request.node.get_closest_marker("tf_cluster") or pytest.mark.tf_cluster.mark
    with tf_cluster_factory(*marker.args, **marker.kwargs) as cluster:
        yield cluster


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    before = list(item.config.stash[RUNNING])
    try:
        yield
    finally:
        for cluster in item.config.stash[RUNNING]:
            if cluster not in before:
                item.addfinalizer(cluster.stop)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    uses_clusters = "tf_cluster_factory" in getattr(item, "fixturenames", ())
    for cluster in item.config.stash[RUNNING] if report.failed and uses_clusters else ():
        for name, task in cluster.tasks.items() if not cluster.state.stopped else ():
            faults = [f"in force: {fault}" for fault in cluster.faults if name in fault.tasks]
            status = f"{task.state}, pid {task.pid}" + (f": it {task.ending}" if task.ending else "")
            report.sections.append(
                (f"tfcluster {name} ({status})", "\n".join([*faults, cluster.logs(name, _LOG_LINES)]))
            )
    return report
