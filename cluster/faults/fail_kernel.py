"""A kernel that cannot be built."""

from typing import ClassVar

from cluster.faults.function_failure import FunctionFailure


class FailKernel(FunctionFailure, frozen=True, kw_only=True):
    """Make a task fail to build the kernels of functions that place a node there."""

    verb: ClassVar[str] = "fail_kernel"
    stage: ClassVar[str] = "kernel construction"
