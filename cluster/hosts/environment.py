"""The environment variables of every process that runs a task or a user's command."""

import json
import os
from collections.abc import Mapping
from typing import Any

from cluster.hosts.gpus import given_gpus
from cluster.hosts.host import Loading, TaskSpec
from cluster.hosts.site import sitecustomize
from cluster.native.settings import server_variables
from cluster.network.guard.port_filter import GUARD_VARIABLE
from cluster.spawn import helper_command
from cluster.topology.names import TaskName

# By default TensorFlow waits for a dead peer for ever.
_FAIL_FAST = {"GRPC_FAIL_FAST": "use_caller"}


def for_loading(loading: Loading) -> dict[str, str]:
    """Of a fork server, in which TensorFlow loads."""
    inherited = loading.shell.variables if loading.shell else os.environ
    env = {**inherited, "CUDA_VISIBLE_DEVICES": "", **loading.job_env, **loading.launch_env}
    if loading.preload == "library":
        env.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    return env


def for_task(spec: TaskSpec, is_exposed: bool) -> dict[str, str]:
    """Our defaults, then what the user has set, then what the task cannot work without."""
    env = {"TF_NUM_INTRAOP_THREADS": str(spec.threads)} if spec.threads else {}
    if not spec.tf_config or "ps" in spec.tf_config["cluster"]:
        env |= _FAIL_FAST
    if spec.work.preload == "nothing":
        env |= {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    if spec.shares_gpus:
        # Otherwise the first process takes all of the GPU's memory.
        env["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    env |= for_loading(spec.loading)
    env |= server_variables(env, spec.name)
    if spec.gpus:
        env["CUDA_VISIBLE_DEVICES"] = env[sitecustomize.GPUS] = ",".join(map(_physical_gpu, spec.gpus))
    if not spec.tf_config:
        return env
    if "TFCLUSTER_DATA_SERVICE" in spec.variables:
        env["no_grpc_proxy"] = _without_http_proxy(env, json.loads(spec.variables["TFCLUSTER_CLUSTER"]))
    return _for_program({**env, **spec.variables}, spec.tf_config, is_exposed)


def _without_http_proxy(env: Mapping[str, str], cluster: Mapping[str, Any]) -> str:
    """tf.data's channels do not read the options that keep TensorFlow's others away from `http_proxy`."""
    jobs = (tasks.values() if isinstance(tasks, dict) else tasks for tasks in cluster.values())
    hosts = {address.rpartition(":")[0].strip("[]") for addresses in jobs for address in addresses}
    return ",".join(filter(None, [env.get("no_grpc_proxy") or env.get("no_proxy"), *sorted(hosts)]))


def for_exec(task: TaskName, tf_config: Mapping[str, Any], is_exposed: bool, guard_pid: int | None) -> dict[str, str]:
    env = {**_FAIL_FAST, **os.environ, **server_variables(os.environ, task)}
    if guard_pid:
        # The command may leave the work to a child that does not inherit the guard's channel.
        env[GUARD_VARIABLE] = str(guard_pid)
    return _for_program(env, tf_config, is_exposed)


def _for_program(env: Mapping[str, str], tf_config: Mapping[str, Any], is_exposed: bool) -> dict[str, str]:
    env = {**env, "TF_CONFIG": json.dumps(tf_config)}
    # Any Python that the program starts then has our additions too.
    folder = os.path.dirname(sitecustomize.__file__)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, env.get("PYTHONPATH"))))
    if not is_exposed:
        env[sitecustomize.GUARD_COMMAND] = json.dumps(helper_command("cluster.network.guard.one_port", True))
    return env


def _physical_gpu(gpu: str) -> str:
    """An index counts within the GPUs that this process was given."""
    given = given_gpus()
    return given[int(gpu)] if given and gpu.isdigit() else gpu
