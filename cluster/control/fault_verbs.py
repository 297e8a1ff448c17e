"""The methods of `Cluster` that inject faults and undo them."""

import secrets

from cluster.control.fault import Fault
from cluster.control.lifetime import Lifetime
from cluster.faults.black_hole import BlackHole
from cluster.faults.delay import Delay
from cluster.faults.fail_graph_pass import FailGraphPass
from cluster.faults.fail_kernel import FailKernel
from cluster.faults.fail_rpc import FailRpc
from cluster.faults.limit_bandwidth import LimitBandwidth
from cluster.faults.partition import Partition
from cluster.faults.pause import Pause
from cluster.topology.fault_kind import FaultKind, LinkFault
from cluster.topology.names import TaskLike, TaskName, TasksLike, known_task


class FaultVerbs:
    _lifetime: Lifetime

    @property
    def faults(self) -> list[Fault]:
        """Those that are in force."""
        return [Fault(self, key, fault) for key, fault in self._lifetime.control.state().faults.items()]

    def pause(self, task: TaskLike) -> Fault:
        """Freeze the task's process, as a long stall would.

        Like every lasting fault, it can be the subject of a `with`:

            with cluster.pause("worker:1"):
                assert cluster.tasks["worker:1"].state == "paused"
        """
        return self._inject(Pause, task=task)

    def resume(self, task: TaskLike) -> None:
        """Undo every pause of the task."""
        control = self._lifetime.control
        self._lifetime.change(control.resume, known_task(task, control.state().tasks))

    def fail_graph_pass(
        self, task: TaskLike, code: str = "INTERNAL", message: str = "injected failure", node: str | None = None
    ) -> Fault:
        """Make a graph optimization pass in the task fail for functions that place a node, or `node`, there."""
        return self._inject(FailGraphPass, task=task, code=code, message=message, node=node)

    def fail_kernel(
        self, task: TaskLike, code: str = "INTERNAL", message: str = "injected failure", node: str | None = None
    ) -> Fault:
        """Like `fail_graph_pass`, but while the task builds the function's kernels. It works on any platform."""
        return self._inject(FailKernel, task=task, code=code, message=message, node=node)

    def partition(self, source: TasksLike, target: TasksLike, one_way: bool = False) -> Fault:
        """Fail calls between two tasks, jobs or lists of them. With `one_way`, only calls that `source` makes.

        Like every network fault, it needs a cluster with `network="proxied"`.
        """
        return self._inject(Partition, source=source, target=target, one_way=one_way)

    def black_hole(self, source: TasksLike, target: TasksLike, one_way: bool = False) -> Fault:
        """Like `partition`, but calls get no answer instead of an error. They go on after the undo."""
        return self._inject(BlackHole, source=source, target=target, one_way=one_way)

    def delay(
        self, source: TasksLike, target: TasksLike, seconds: float | str, one_way: bool = False, jitter: float | str = 0
    ) -> Fault:
        """Hold each message for `seconds`, give or take `jitter`. With `one_way`, only those from `source`."""
        return self._inject(Delay, source=source, target=target, seconds=seconds, one_way=one_way, jitter=jitter)

    def limit_bandwidth(
        self, source: TasksLike, target: TasksLike, bytes_per_second: float | str, one_way: bool = False
    ) -> Fault:
        """Let only so many bytes a second pass in each direction. With `one_way`, only from `source`."""
        return self._inject(
            LimitBandwidth, source=source, target=target, bytes_per_second=bytes_per_second, one_way=one_way
        )

    def reset_connections(self, source: TasksLike, target: TasksLike) -> None:
        """Break the link's TCP connections, and the calls on them, once."""
        self._lifetime.change(self._lifetime.control.reset, self._parse(LinkFault, source=source, target=target))

    def fail_rpc(
        self,
        task: TaskLike,
        method: str | None = None,
        code: str = "UNAVAILABLE",
        times: int | None = None,
        nth: int | None = None,
        probability: float = 1,
        seed: int = 0,
    ) -> Fault:
        """Fail requests that the task serves, before they reach it: the next `times`, the `nth`, or all.

        With a `probability`, each fails only by that chance. One `seed` always picks the same ones.
        """
        return self._inject(
            FailRpc, task=task, method=method, code=code, times=times, nth=nth, probability=probability, seed=seed
        )

    def heal(self) -> None:
        """Undo every network fault."""
        self._undo(*(key for key, fault in self._lifetime.control.state().faults.items() if fault.needs_proxy))

    def undo(self) -> None:
        """Undo every lasting fault."""
        self._undo(*self._lifetime.control.state().faults)

    def _parse[Kind: FaultKind](self, kind: type[Kind], **fields: object) -> Kind:
        state = self._lifetime.control.state()
        # The first client counts even before it connects, so that a fault can wait for it.
        return kind.parse(fields, state.tasks, [*state.clients, TaskName("client:0")])

    def _inject(self, kind: type[FaultKind], **fields: object) -> Fault:
        fault = self._parse(kind, **fields)
        # Random, since kernel labels made from it live on in processes that serve many clusters.
        handle = Fault(self, secrets.randbits(48), fault)
        try:
            self._lifetime.change(self._lifetime.control.inject, handle.id, fault)
        except KeyboardInterrupt:
            # The caller never gets the handle.
            handle.undo()
            raise
        return handle

    def _undo(self, *fault_ids: int) -> None:
        if fault_ids and not (control := self._lifetime.control).state().stopped:
            self._lifetime.change(control.undo, fault_ids)
