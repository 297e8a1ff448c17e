import os

import pytest
from lab import HOSTS, Lab
from support import eventually


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as made:
        os.environ["TFCLUSTER_SSH"] = made.start_ssh()
        yield made


@pytest.fixture(autouse=True)
def nothing_left_on_any_host(lab):
    yield
    for host in HOSTS:
        assert eventually(lambda: not lab.strays(host), 40), [p.cmdline() for p in lab.strays(host)]  # noqa: B023
