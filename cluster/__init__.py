"""tfcluster: real TensorFlow clusters that start in a second, break on purpose, and leave nothing behind."""

from cluster.version import __version__ as __version__

# Names load on first use, because the commands, the pytest plugin and the fork server all import this package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from cluster.client.client import Client
    from cluster.client.function import Function
    from cluster.client.op_info import op_info
    from cluster.client.tensor import Tensor
    from cluster.client.variable import Variable
    from cluster.control.cluster import Cluster
    from cluster.control.fault import Fault
    from cluster.control.launch import launch
    from cluster.control.task import Task
    from cluster.errors import CallError, ClusterError, Code, ConfigError, ProgramError, RemoteError, StartError
    from cluster.hosts.fork.forker import keep_warm
    from cluster.scenario.drill.drill import drill

_NAMES_BY_MODULE = {
    "client.client": ["Client"],
    "client.function": ["Function"],
    "client.op_info": ["op_info"],
    "client.tensor": ["Tensor"],
    "client.variable": ["Variable"],
    "control.cluster": ["Cluster"],
    "control.fault": ["Fault"],
    "control.launch": ["launch"],
    "control.task": ["Task"],
    "errors": ["CallError", "ClusterError", "Code", "ConfigError", "ProgramError", "RemoteError", "StartError"],
    "hosts.fork.forker": ["keep_warm"],
    "scenario.drill.drill": ["drill"],
}
__all__ = [
    "CallError",
    "Client",
    "Cluster",
    "ClusterError",
    "Code",
    "ConfigError",
    "Fault",
    "Function",
    "ProgramError",
    "RemoteError",
    "StartError",
    "Task",
    "Tensor",
    "Variable",
    "drill",
    "keep_warm",
    "launch",
    "op_info",
]


def __getattr__(name: str) -> object:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(__import__(f"cluster.{module}", fromlist=[name]), name)
    raise AttributeError(f"module 'cluster' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
