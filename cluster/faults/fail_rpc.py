"""Requests that fail before they reach their task."""

import random
from collections.abc import Mapping
from typing import Any, ClassVar

from cluster.errors import Code, ConfigError, unknown
from cluster.topology.fault_kind import MEMBERSHIP_METHODS, Memory, Refusal, TaskFault

RPC_METHODS = (
    *MEMBERSHIP_METHODS,
    *("Enqueue", "StreamingEnqueue", "RunComponentFunction", "WaitQueueDone", "RecvTensor", "RecvBuf"),
    *("CompleteGroup", "CompleteInstance", "GetStepSequence", "MarkRecvFinished"),
    *("CreateWorkerSession", "DeleteWorkerSession", "RegisterGraph", "DeregisterGraph", "RunGraph"),
    *("CleanupGraph", "CleanupAll", "CreateSession", "ExtendSession", "RunStep", "CloseSession", "ListDevices"),
    *("RegisterTask", "Heartbeat", "Barrier", "WaitForAllTasks", "ShutdownTask", "InsertKeyValue", "GetKeyValue"),
)


class RpcMethod(str):
    """In any letter case, or as a full `/service/Method` path."""

    json_schema: ClassVar[dict[str, Any]] = {"type": "string"}

    @classmethod
    def parse(cls, value: object) -> RpcMethod:
        for method in RPC_METHODS:
            if method.lower() == str(value).strip().rpartition("/")[2].lower():
                return cls(method)
        raise ConfigError(unknown("RPC method", value, RPC_METHODS))


class FailRpc(TaskFault, frozen=True, kw_only=True):
    """Fail requests that a task serves: the next few, the nth, or all."""

    verb: ClassVar[str] = "fail_rpc"
    help: ClassVar[Mapping[str, str]] = {
        "method": "Such as RecvTensor or Enqueue. Default: all that carry work.",
        "code": "The status code to fail with.",
        "times": "How many to fail. Default: all.",
        "nth": "The first to fail, counting from 1.",
        "probability": "The chance that each fails, from 0 to 1. Default: 1.",
        "seed": "Picks which requests the chance falls on. Default: 0.",
    }
    needs_proxy: ClassVar[bool] = True

    method: RpcMethod | None = None
    code: Code = Code.UNAVAILABLE
    times: int | None = None
    nth: int | None = None
    probability: float = 1
    seed: int = 0

    def __post_init__(self) -> None:
        for name, count in (("times", self.times), ("nth", self.nth)):
            if count is not None and count < 1:
                raise ConfigError(f"{name} is a whole number, at least 1; got {count!r}", name)
        if not 0 <= self.probability <= 1:
            raise ConfigError(f"a probability is from 0 to 1; got {self.probability:g}", "probability")

    def may_fail(self, callee: str, method: str) -> bool:
        if self.method is None:
            return callee == self.task and method not in MEMBERSHIP_METHODS
        return self.names(callee, method)

    def names(self, callee: str, method: str) -> bool:
        if self.method is None or callee != self.task:
            return False
        # Ops travel by either of the two, depending on the caller's executor.
        return self.method.removeprefix("Streaming") == method.removeprefix("Streaming")

    def on_request(self, method: str, memory: Memory) -> Refusal | None:
        seen = memory["seen"] = memory.get("seen", 0) + 1
        failed = memory.get("failed", 0)
        if seen < (self.nth or 1) or failed == self._limit:
            return None
        if random.Random(f"{self.seed} {seen}").random() >= self.probability:
            return None
        memory["failed"] = failed + 1
        return Refusal(self.code, f"{method} was made to fail [fail_rpc on {self.task}]")

    @property
    def _limit(self) -> int | None:
        """`nth` alone fails that one request."""
        return 1 if self.nth and self.times is None and self.probability == 1 else self.times

    def __str__(self) -> str:
        chance = f", by a chance of {self.probability:g} with the seed {self.seed}" if self.probability < 1 else ""
        return f"fail_rpc {self.method or 'calls'} on {self.task} with {self.code}{chance}"
