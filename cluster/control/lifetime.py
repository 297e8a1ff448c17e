"""All that one process holds of a cluster, from its start to its stop: the owner, clients and a launch."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from cluster import forks
from cluster.control.preload import loading_client
from cluster.events import History
from cluster.interrupts import uninterrupted
from cluster.topology.config import ClusterConfig
from cluster.topology.roles import Roles

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from cluster.client.attached.attachment import Attachment
    from cluster.client.session.session import Session
    from cluster.control.interface import ClusterControl
    from cluster.control.named.owner_proxy import OwnerProxy
    from cluster.control.named.publication import Publication
    from cluster.control.owner.owner import Owner
    from cluster.control.programs.launch_plan import LaunchPlan
    from cluster.control.programs.run import Run
    from cluster.control.programs.standing import Oversight, Standing
    from cluster.hosts.work.kind import Work


class Lifetime:
    """It never refers to its `Cluster`, so that one can tell when its user has let go of it."""

    def __init__(self, config: ClusterConfig, name: str | None, log_dir: str | None, history: History) -> None:
        self.config = config
        self.name = name
        self.history = history
        # One of these is set once it has started, as this process or another owns the cluster.
        self.owner: Owner | None = None
        self.proxy: OwnerProxy | None = None
        self.attachment: Attachment | None = None
        self.sessions: set[Session] = set()
        self.run: Run | None = None
        self._log_dir = log_dir
        self._publication: Publication | None = None
        self._lock = threading.RLock()
        self._starting_thread: int | None = None
        self._pid = os.getpid()

    @property
    def started(self) -> ClusterControl | None:
        return self.owner or self.proxy

    @property
    def control(self) -> ClusterControl:
        self.start()
        self.check_not_inherited()
        assert self.started
        return self.started

    @property
    def outlives_clients(self) -> bool:
        """Whether the servers are still there after `stop`, and so must be told to drop a client's state."""
        return not self.owner or self.config.in_process

    def check_not_inherited(self) -> None:
        if self.owner and os.getpid() != self._pid:
            raise forks.refusal("This cluster belongs to the process from which this one was forked")

    def attach(self, proxy: OwnerProxy) -> None:
        self.proxy = proxy
        atexit.register(self.stop)

    def start(self, for_clients: bool = True) -> None:
        if not self.started:
            with loading_client() if for_clients and not forks.Runtime.is_inherited else contextlib.nullcontext():
                self.start_for({}, Roles())

    def start_for(self, programs: Mapping[str, Work], roles: Roles) -> None:
        """The jobs in `programs` get no servers, since a launch follows."""
        with self._lock:
            if self.started:
                return
            from cluster.control.owner.owner import Owner

            self._pid, self._starting_thread = os.getpid(), threading.get_ident()
            try:
                if self.name is not None:
                    from cluster.control.named.publication import Holder, Publication

                    self._publication = Publication(self.name)
                    self.name = self._publication.name
                self.owner = Owner(self.config, self.history, self._log_dir)
                atexit.register(self.stop)
                self.owner.start(programs, roles)
                if self._publication:
                    self._publication.serve(self.owner, Holder(self.stop, self._serve_guest))
            except BaseException:
                try:
                    uninterrupted(self._close_all)
                finally:
                    self.owner = None
                raise
            finally:
                self._starting_thread = None

    def stop(self) -> None:
        # A forked copy of this process must not stop its parent's cluster.
        if os.getpid() != self._pid:
            return
        if self._starting_thread == threading.get_ident():
            # From a signal handler. Another thread would wait for the locks that this one holds.
            self._stop()
            return
        try:
            # On this thread, so that Ctrl-C cuts the grace short.
            if self.run:
                self.run.stop()
        finally:
            uninterrupted(self._stop)

    def abandon(self) -> None:
        """For a finalizer, which may run in any thread and under any lock."""
        if self.owner and os.getpid() == self._pid and not self.owner.state().stopped:
            # If Python is ending and starts no thread, the exit handler stops it.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self.stop, name="tfcluster-stop", daemon=False).start()

    def _stop(self) -> None:
        with self._lock:
            self._close_all()

    def _close_all(self) -> None:
        with contextlib.ExitStack() as cleanup:
            atexit.unregister(self.stop)
            if publication := self._publication:
                self._publication = None
                cleanup.callback(publication.close)
            if self.started:
                cleanup.callback(self.started.close)
            if self.run:
                cleanup.callback(self.run.stop)
            if self.attachment:
                cleanup.callback(self.attachment.close)
            for session in self.open_sessions():
                session.settle()
                session.close(leave=self.outlives_clients)

    def open_sessions(self) -> list[Session]:
        self.sessions.difference_update([session for session in list(self.sessions) if session.is_closed])
        return [] if forks.Runtime.is_inherited else list(self.sessions)

    def change[T](self, verb: Callable[..., T], *arguments: Any) -> T:
        """Work written before a change runs before it, and clients have caught up when it returns."""
        for session in self.open_sessions():
            session.settle()
        result = uninterrupted(verb, *arguments)
        for session in self.open_sessions():
            session.follow()
        if self.attachment and not forks.Runtime.is_inherited:
            self.attachment.follow()
        return result

    def begin_run(
        self,
        plan: LaunchPlan,
        on_end: Callable[[Exception | None], None] | None = None,
        tell_guest: Callable[[Standing], None] = lambda _: None,
    ) -> Run:
        from cluster.control.programs.run import Run

        def begin(tell: Callable[[Standing], None]) -> Oversight:
            if self.proxy:
                from cluster.control.programs.guest import RemoteOverseer

                return RemoteOverseer(self.proxy.open_launch(), plan, self.history, tell)
            from cluster.control.programs.overseer import Overseer

            def tell_both(standing: Standing) -> None:
                tell_guest(standing)
                tell(standing)

            assert self.owner
            return Overseer(self.owner, plan, self.history, tell_both)

        self.run = Run(begin, self.control, self.history, plan.output, on_end)
        return self.run

    def _serve_guest(self, connection: Connection) -> None:
        from cluster.control.programs.guest import serve_guest

        def begin(plan: LaunchPlan, tell: Callable[[Standing], None]) -> Oversight:
            return self.change(self.begin_run, plan, None, tell)._oversight

        serve_guest(connection, self.history, begin)
