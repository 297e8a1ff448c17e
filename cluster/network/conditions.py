"""Applies the faults in force to one call at a time."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Mapping

from cluster.errors import Code
from cluster.network import messages
from cluster.network.channels import BOOKKEEPER
from cluster.topology.faults import MEMBERSHIP_METHODS, BandwidthLimit, Delay, NetworkFault, Partition, RpcFailure


class RefusalError(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class Conditions:
    def __init__(self) -> None:
        self.faults: Mapping[int, NetworkFault] = {}
        self._changed = asyncio.Event()
        self._seen: Counter[int] = Counter()
        self._busy_until: dict[tuple[int, str | None, str | None], float] = {}

    def replace(self, faults: Mapping[int, NetworkFault]) -> None:
        self.faults = faults
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    def cut(self, caller: str | None, callee: str) -> RefusalError | None:
        if any(isinstance(fault, Partition) and fault.covers(caller, callee) for fault in self.faults.values()):
            return RefusalError(Code.UNAVAILABLE, f"{callee} is cut off from {caller}")
        return None

    async def defer_update(self, callee: str) -> None:
        """Our clients defer their updates under such a fault, but one in another process may just have begun."""
        while any(
            isinstance(fault, RpcFailure) and fault.task == callee and fault.matches("UpdateContext")
            for fault in self.faults.values()
        ):
            await self._changed.wait()

    async def admit(self, caller: str | None, callee: str, method: str, request: bytes) -> None:
        """Hold or refuse one request on its way to `callee`."""
        if caller == BOOKKEEPER:
            return
        if not (spared := is_spared(method, request)):
            await self.carry(caller, callee, len(request))
        while refusal := self.cut(caller, callee):
            if not spared:
                raise refusal
            await self._changed.wait()
        if messages.is_housekeeping(method, request):
            return
        hit = None
        for fault_id, fault in self.faults.items():
            if isinstance(fault, RpcFailure) and fault.task == callee and fault.matches(method):
                self._seen[fault_id] += 1
                past_first = self._seen[fault_id] - fault.nth
                if past_first >= 0 and (fault.times is None or past_first < fault.times):
                    hit = hit or fault
        if hit:
            raise RefusalError(hit.code, f"{method} was made to fail [fail_rpc on {callee}]")

    async def carry(self, source: str | None, target: str | None, size: int) -> None:
        """Take as long as `size` bytes need on this link. Undoing a fault releases what it holds."""
        for fault_id, fault in self.faults.items():
            if isinstance(fault, Delay) and fault.covers(source, target):
                await self._hold(fault_id, time.monotonic() + fault.seconds)
            elif isinstance(fault, BandwidthLimit) and fault.covers(source, target):
                link = (fault_id, source, target)
                start = max(time.monotonic(), self._busy_until.get(link, 0))
                self._busy_until[link] = start + size / fault.bytes_per_second
                await self._hold(fault_id, self._busy_until[link])

    async def _hold(self, fault_id: int, until: float) -> None:
        while fault_id in self.faults and (remaining := until - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), remaining)


def is_spared(method: str, request: bytes) -> bool:
    """These are never slowed, and wait out a partition.

    Failing one would cost a healthy task its variables or leak a tensor, and while an update waits for one, the
    client can fetch from no task.
    """
    return method in MEMBERSHIP_METHODS or messages.drops_handle(method, request)
