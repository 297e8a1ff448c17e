"""Applies the faults in force to one call at a time."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from cluster.errors import Code
from cluster.network import messages
from cluster.network.channels import BOOKKEEPER
from cluster.topology.fault_kind import MEMBERSHIP_METHODS, FaultKind, Memory


class RefusalError(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class Conditions:
    def __init__(self) -> None:
        self.faults: Mapping[int, FaultKind] = {}
        self._changed = asyncio.Event()
        self._memories: dict[int, Memory] = {}

    def replace(self, faults: Mapping[int, FaultKind]) -> None:
        self.faults = faults
        self._memories = {fault_id: self._memories.get(fault_id, {}) for fault_id in faults}
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    def cut(self, caller: str | None, callee: str) -> RefusalError | None:
        """The error of calls on this link, if they are to fail."""
        if any(fault.cuts(caller, callee) and not fault.is_silent for fault in self.faults.values()):
            return RefusalError(Code.UNAVAILABLE, f"{callee} is cut off from {caller}")
        return None

    async def defer_update(self, callee: str) -> None:
        """Our clients defer their updates under such a fault, but one in another process may just have begun."""
        while any(fault.may_fail(callee, "UpdateContext") for fault in self.faults.values()):
            await self._changed.wait()

    async def admit(self, caller: str | None, callee: str, method: str, request: bytes) -> None:
        """Hold or refuse one request on its way to `callee`."""
        if caller == BOOKKEEPER:
            return
        if not (spared := is_spared(method, request)):
            await self._carry(caller, callee, len(request))
        await self._await_link(caller, callee, may_refuse=not spared)
        if messages.is_housekeeping(method, request):
            return
        # All see the request, so that each keeps its own count.
        refusals = [
            fault.on_request(method, self._memories[fault_id])
            for fault_id, fault in self.faults.items()
            if fault.may_fail(callee, method)
        ]
        if refusal := next(filter(None, refusals), None):
            raise RefusalError(*refusal)

    async def answer(self, caller: str | None, callee: str, size: int) -> None:
        """Hold one answer on its way back to `caller`."""
        await self._carry(callee, caller, size)
        await self._await_link(caller, callee, may_refuse=True)

    async def _await_link(self, caller: str | None, callee: str, may_refuse: bool) -> None:
        while any(fault.cuts(caller, callee) for fault in self.faults.values()):
            if may_refuse and (refusal := self.cut(caller, callee)):
                raise refusal
            await self._changed.wait()

    async def _carry(self, source: str | None, target: str | None, size: int) -> None:
        """Take as long as `size` bytes need on this link. Undoing a fault releases what it holds."""
        for fault_id, fault in self.faults.items():
            until = time.monotonic() + fault.on_message(source, target, size, self._memories.get(fault_id, {}))
            while fault_id in self.faults and (remaining := until - time.monotonic()) > 0:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), remaining)


def is_spared(method: str, request: bytes) -> bool:
    """These are never slowed, and wait out a partition.

    Failing one would cost a healthy task its variables or leak a tensor, and while an update waits for one, the
    client can fetch from no task.
    """
    return method in MEMBERSHIP_METHODS or messages.drops_handle(method, request)
