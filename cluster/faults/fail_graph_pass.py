"""A graph optimization that fails."""

from typing import ClassVar

from cluster.errors import ClusterError
from cluster.faults.function_failure import FunctionFailure
from cluster.topology.fault_kind import Means


class FailGraphPass(FunctionFailure, frozen=True, kw_only=True):
    """Make a graph optimization pass in a task fail for functions that place a node there."""

    verb: ClassVar[str] = "fail_graph_pass"
    stage: ClassVar[str] = "graph pass"

    def check(self, means: Means) -> None:
        super().check(means)
        if obstacle := means.graph_pass_obstacle(self.task):
            raise ClusterError(
                f"fail_graph_pass does not work with this TensorFlow build (its self-test failed: {obstacle}). "
                "fail_kernel fails the same functions in the same task, a step later."
            )
