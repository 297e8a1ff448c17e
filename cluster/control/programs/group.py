"""Starts and stops the tasks of a launch together."""

import contextlib
import os
import secrets
import signal
import time
from collections.abc import Callable, Sequence

from cluster.control.owner.owner import Owner
from cluster.control.owner.slot import Life, Slot
from cluster.control.programs import blame
from cluster.control.programs.launch_plan import LaunchPlan
from cluster.errors import ConfigError, StartError
from cluster.topology.names import TaskName
from cluster.topology.roles import DATA_JOBS, DISPATCHER, Roles, without_gaps
from cluster.topology.state import State

# For a program that has failed to run its exit handlers.
_EXIT_SECONDS = 2.0
# For a host to say whether a program handles SIGTERM, however short the grace.
_ANSWER_SECONDS = 5.0


class Group:
    """Its methods need the owner's lock. `due` has the tasks that are stopped, and are to start again."""

    def __init__(
        self, owner: Owner, plan: LaunchPlan, say: Callable[[str], None], is_ending: Callable[[], bool]
    ) -> None:
        self.due: set[TaskName] = set()
        self.started_at = time.monotonic()
        self.first_event = 0
        self.is_hurried = False
        self._owner = owner
        self._supervisor = owner.supervisor
        self._plan = plan
        self._roles = plan.roles
        self._say = say
        self._is_ending = is_ending
        self._journal = ""

    @property
    def slots(self) -> list[Slot]:
        return list(self._supervisor.slots.values())

    def form(self) -> None:
        """Take the cluster over. Served tasks go on as they are."""
        try:
            self._supervisor.roles, self._supervisor.grace = self._roles, self._plan.grace
            self._supervisor.shell = self._plan.shell
            self._supervisor.gpus.grant(self.slots, self._roles)
            self._check_guests_gpus()
            self._remove_data_tasks(but=self._roles.data_tasks)
            self._owner.enlist(self._roles.data_tasks)
            for slot in self.slots:
                slot.next_attempt = 0
            self._journal = secrets.token_hex(8)
            self._cast(self.slots)
            self._owner.end(slots := [slot for slot in self.slots if slot.program])
            self._start(slots, "handed to a program")
        except BaseException:
            self._release()
            raise
        self._owner.launch = self

    def dissolve(self) -> None:
        try:
            self.stop([slot for slot in self.slots if slot.program])
        finally:
            self._release()

    def _check_guests_gpus(self) -> None:
        """GPUs are counted and handed out among the owner's."""
        wanted = self._plan.shell and self._plan.shell.variables.get("CUDA_VISIBLE_DEVICES")
        has_gpus = any(slot.gpus and slot.site is self._supervisor.sites.home for slot in self.slots)
        if has_gpus and wanted not in (None, os.environ.get("CUDA_VISIBLE_DEVICES")):
            raise ConfigError(
                f"CUDA_VISIBLE_DEVICES is {wanted!r} here, but was not where the cluster was started, which decides "
                "its GPUs. Unset it, or start a cluster from here."
            )

    def _remove_data_tasks(self, but: Sequence[TaskName]) -> None:
        for slot in self.slots:
            if slot.name.job in DATA_JOBS and slot.name.job not in self._owner.config().jobs and slot.name not in but:
                self._owner.remove(slot.name)

    def _give_servers_back(self) -> None:
        """A guest leaves the cluster as it found it: up."""
        if self._plan.shell and not self._supervisor.is_abandoned:
            self._remove_data_tasks(but=())
            self._owner.revive([slot for slot in self.slots if slot.life.is_over], "restarted")

    def _release(self) -> None:
        self._owner.launch, self._supervisor.roles, self._supervisor.shell = None, Roles(), None
        for slot in self.slots:
            slot.program = None
        # If they are no longer there, a task's next start says so.
        with contextlib.suppress(StartError):
            self._supervisor.gpus.grant([slot for slot in self.slots if slot.life.is_over], Roles())
        self._give_servers_back()

    def _cast(self, slots: Sequence[Slot]) -> None:
        names = without_gaps(self._supervisor.slots)
        for slot in slots:
            slot.program = self._plan.work_for(slot.name, names[slot.name] != slot.name, self._journal)

    def _start(self, slots: Sequence[Slot], fate: str) -> None:
        self.first_event = len(self._owner.events())
        self._owner.revive(slots, fate)
        self.started_at = time.monotonic()

    def stop_for_restart(self, slots: Sequence[Slot] | None = None) -> None:
        """By default all but the side-cars. The data service starts afresh with them, as its readers do."""
        if slots is None:
            slots = [slot for slot in self.slots if slot.name.job not in self._roles.sidecars]
            self._journal, attempt = secrets.token_hex(8), max(slot.next_attempt for slot in slots)
            for slot in slots:
                slot.next_attempt = attempt
        self.due.update(slot.name for slot in slots)
        self.stop(slots)

    def disband(self, task: TaskName, change: str) -> None:
        if change == "removed" and task == DISPATCHER and self._roles.data_workers:
            raise ConfigError(f"{task} cannot be removed while the program runs; kill or restart it")
        if change == "removed" and self._working(self.slots) == [task]:
            raise ConfigError(
                f"{task} cannot be removed: no other task does the program's work. Stop the launch instead"
            )
        # Refuses a new job that would have nothing to run, while nothing has been stopped yet.
        self._plan.work_for(task, False, self._journal)
        if self._roles.is_known_to_others(task.job):
            self._say(f"{task} is {change}, so the group starts again")
            self.stop_for_restart()

    def _working(self, slots: Sequence[Slot]) -> list[TaskName]:
        slots = [slot for slot in slots if self._roles.does_work(slot.name.job)]
        return [slot.name for slot in slots if not self._supervisor.look_for_serving(slot.life)]

    def regroup(self, newcomers: Sequence[Slot] = ()) -> None:
        slots = [slot for slot in self.slots if slot.name in self.due or slot in newcomers]
        if slots and not self._is_ending():
            # One may have been restarted by hand meanwhile.
            self._owner.end(slots)
            self._cast(slots)
            self._start(slots, "restarted")
        self.due.clear()

    def stop(self, slots: Sequence[Slot]) -> None:
        """Programs that handle SIGTERM get the grace. All else stays until they are through, and is then killed."""
        lives = [slot.life for slot in slots if not slot.life.is_over and self.is_users(slot.life)]
        # One that is failing is on its way out already.
        failing, warned = [life for life in lives if life.failed_at], [life for life in lives if not life.failed_at]
        began, has_failed = time.monotonic(), any(slot.life.failed_at for slot in slots)

        def wait(is_through: Callable[[Life], object], among: Sequence[Life], seconds: float) -> None:
            self._owner.store.wait_for(
                lambda: self.is_hurried or all(life.is_over or is_through(life) for life in among),
                began + seconds - time.monotonic(),
            )

        for life in warned if not self.is_hurried else ():
            self._supervisor.warn(life, signal.SIGTERM)
        wait(lambda life: life.is_saving is not None, warned, _ANSWER_SECONDS)
        if saving := _still_saving(warned):
            for life in (slot.life for slot in slots if slot.life.task.state is State.PAUSED):
                life.site.host.signal(life.task.life, signal.SIGCONT)
            self._say(f"waiting up to {self._plan.grace:g} s for {saving} to handle SIGTERM")
        wait(lambda life: not life.is_saving, warned, self._plan.grace)
        wait(lambda _: False, failing, _EXIT_SECONDS)
        if late := _still_saving(warned):
            reason = (
                "at once, as asked" if self.is_hurried else f"still running after the grace of {self._plan.grace:g} s"
            )
            self._say(f"SIGKILL for {late}: {reason}")
        self._owner.end(slots)
        for life in warned:
            # After a failure, that a peer is lost is no news.
            if (failure := blame.failure_in_grace(life)) and not (has_failed and blame.lost_a_peer(life)):
                self._say(f"{life.task.name} {failure} after SIGTERM, so it may not have saved")

    def pass_on(self, number: int) -> list[Life]:
        """Returns the programs that were told."""
        lives = [slot.life for slot in self.slots if not slot.life.is_over and self.is_users(slot.life)]
        for life in lives:
            self._supervisor.warn(life, number)
        return lives

    def is_users(self, life: Life) -> bool:
        return life.task.is_program and self._roles.runs_program(life.task.name.job)


def _still_saving(lives: Sequence[Life]) -> str:
    return ", ".join(life.task.name for life in lives if life.is_saving and not life.is_over)
