import os
import sys
import time

import pytest
from support import background

from cluster.hosts import stacks
from cluster.hosts.site import sitecustomize


@pytest.mark.slow
def test_the_first_stack_of_a_process_is_waited_for():
    """Its first signal takes page faults on the way to the handler, during which it is neither pending nor blocked."""
    env = os.environ | {"PYTHONPATH": os.path.dirname(sitecustomize.__file__), "TFCLUSTER_TASK": "a:0"}
    for _ in range(300):
        with background([sys.executable, "-c", "import time; print(flush=True); time.sleep(99)"], env=env) as process:
            process.stdout.readline()
            time.sleep(0.003)
            assert [stack[0].function for stack in stacks.take(process.pid).threads] == ["<module>"]
