"""The environment variables of every process that runs a task or a user's command."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from cluster.errors import StartError
from cluster.hosts.host import TaskSpec
from cluster.hosts.site import sitecustomize
from cluster.hosts.work.kind import Preload
from cluster.native.settings import server_variables
from cluster.network.guard.port_filter import GUARD_VARIABLE
from cluster.spawn import allocator_settings, helper_command
from cluster.topology.names import TaskName

# By default TensorFlow waits for a dead peer for ever.
_FAIL_FAST = {"GRPC_FAIL_FAST": "use_caller"}


def for_loading(preload: Preload, job_env: Mapping[str, str]) -> dict[str, str]:
    """Of a fork server, in which TensorFlow loads."""
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **job_env}
    if preload == "library":
        env.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
        env |= allocator_settings(env)
    return env


def for_task(spec: TaskSpec, is_exposed: bool) -> dict[str, str]:
    """Our defaults, then what the user has set, then what the task cannot work without."""
    env = {"TF_NUM_INTRAOP_THREADS": str(spec.threads)} if spec.threads else {}
    if not spec.tf_config or "ps" in spec.tf_config["cluster"]:
        env |= _FAIL_FAST
    env |= for_loading(spec.work.preload, spec.job_env)
    env |= server_variables(env, spec.name)
    if spec.gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(_physical_gpu(gpu) for gpu in spec.gpus)
    return _for_program(env, spec.tf_config, is_exposed) if spec.tf_config else env


def for_exec(task: TaskName, tf_config: Mapping[str, Any], is_exposed: bool, guard_pid: int | None) -> dict[str, str]:
    env = {**_FAIL_FAST, **os.environ, **server_variables(os.environ, task)}
    if guard_pid:
        # The command may leave the work to a child that does not inherit the guard's channel.
        env[GUARD_VARIABLE] = str(guard_pid)
    return _for_program(env, tf_config, is_exposed)


def _for_program(env: Mapping[str, str], tf_config: Mapping[str, Any], is_exposed: bool) -> dict[str, str]:
    env = {**env, "TF_CONFIG": json.dumps(tf_config)}
    if not is_exposed:
        # Any Python that the program starts then guards the ports that TensorFlow picks by itself.
        folder = os.path.dirname(sitecustomize.__file__)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, env.get("PYTHONPATH"))))
        env[sitecustomize.GUARD_COMMAND] = json.dumps(helper_command("cluster.network.guard.one_port", True))
    return env


def _physical_gpu(gpu: str) -> str:
    """An index counts within the GPUs that this process was given, as by a scheduler."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ or not gpu.isdigit():
        return gpu
    visible = [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name.strip()]
    if int(gpu) >= len(visible):
        raise StartError(f"it wants GPU {gpu}, but CUDA_VISIBLE_DEVICES lists only {len(visible)}")
    return visible[int(gpu)]
