import json
import shutil
import socket
import subprocess
import sys

import pytest
from outsider import OPEN_PORT, PREFACE
from support import ROOT, run

UNSHARE = ["unshare", "--map-root-user", "--net"]


@pytest.mark.parametrize("mode", ["processes", "in-process", "proxied", "programs"])
def test_nothing_is_served_to_another_network(mode):
    probe = [*UNSHARE, "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("a network namespace cannot be made here")
    outcome = json.loads(run([*UNSHARE, sys.executable, ROOT / "tests/outsider.py", mode]).stdout)
    assert outcome["served"] == [OPEN_PORT]
    assert outcome["attempts"] > 100
    # The two tasks, a replacement, the client and the open one.
    assert outcome["ports"] >= 5


def test_closed_client_serves_nobody(start):
    client = start().connect()
    port = client.session.connection.server_def.port

    def is_served():
        try:
            with socket.create_connection(("127.0.0.1", port), 30) as connection:
                connection.sendall(PREFACE)
                return bool(connection.recv(1))
        except ConnectionError:
            return False

    assert is_served()
    client.close()
    assert not is_served()
