import contextlib
import functools
import os
import uuid

import psutil
import pytest
from hypothesis import HealthCheck, settings
from support import eventually

from tfcluster_pytest import RUNNING

pytest_plugins = ["pytester"]
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
MARK = "TFCLUSTER_TEST_RUN"


def pytest_addoption(parser):
    parser.addoption("--in-process", action="store_true", help="give the `start` fixture in-process servers")


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """Keeps named clusters and logs apart from the user's, and marks every process that the tests start."""
    os.environ["XDG_RUNTIME_DIR"] = str(tmp_path_factory.mktemp("run"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ[MARK] = uuid.uuid4().hex
    yield
    assert eventually(lambda: not marked_processes()), marked_processes()


def marked_processes():
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(MARK) == os.environ[MARK]:
                found.add(process)
    return found


@pytest.fixture(autouse=True)
def no_leaked_process(own_folders, tf_cluster_factory, pytestconfig):
    def leaked():
        # A cluster of a wider scope may have restarted a task, and the plugin keeps its fork servers to the end.
        clusters = [cluster for cluster in pytestconfig.stash[RUNNING] if not cluster.state.stopped]
        in_use = {task.pid for cluster in clusters for task in cluster.tasks.values()}
        with contextlib.suppress(psutil.NoSuchProcess):
            return [
                process
                for process in marked_processes() - before
                if process.pid not in in_use
                and not (process.ppid() == os.getpid() and "fork.server" in " ".join(process.cmdline()))
            ]
        return leaked()

    before = marked_processes()
    yield
    if not eventually(lambda: not leaked(), 5):
        commands = [process.cmdline() for process in leaked()]
        for process in leaked():
            process.kill()
        pytest.fail(f"leaked processes: {commands}")


@pytest.fixture
def in_process(pytestconfig):
    return pytestconfig.getoption("--in-process")


@pytest.fixture
def start(tf_cluster_factory, in_process):
    with contextlib.ExitStack() as stack:
        make = functools.partial(tf_cluster_factory, in_process=in_process)
        yield lambda *jobs, **options: stack.enter_context(make(*jobs, **options))


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def asynchronous(request):
    return request.param
