"""Has a user's Python, wherever it is started from, guard the ports that TensorFlow picks by itself."""

import json
import os
from collections.abc import Mapping

from cluster.hosts.site import sitecustomize
from cluster.spawn import helper_command


def picked_port_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    folder = os.path.dirname(sitecustomize.__file__)
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, (folder, inherited.get("PYTHONPATH")))),
        sitecustomize.GUARD_COMMAND: json.dumps(helper_command("cluster.network.guard.one_port", True)),
    }
