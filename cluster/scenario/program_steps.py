"""Steps that run a program, or wait."""

import time
from typing import Any, ClassVar

from cluster.control.programs.launch_plan import LaunchPlan, Restart
from cluster.errors import Code, ConfigError, RemoteError
from cluster.hosts.work.program import HOLD
from cluster.scenario.stage import Stage
from cluster.scenario.step import DEFAULT_SECONDS, Step
from cluster.topology.fields import Duration
from cluster.topology.roles import GRACE_SECONDS, STALL_SECONDS, Roles


class _WaitingStep(Step, frozen=True):
    keeps_own_time: ClassVar[bool] = True


class Launch(_WaitingStep, frozen=True):
    """Start a script, module or command, or the jobs' own. It runs code, with the rights of whoever runs the file."""

    script: str | None = None
    module: str | None = None
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    serve: list[str] = []
    sidecar: list[str] = []
    data_service: int = 0
    keras_fixes: bool = True
    gpus: int | None = None
    max_restarts: int = 0
    restart: Restart = Restart.GROUP
    grace: Duration = Duration(GRACE_SECONDS)
    stall: Duration = Duration(STALL_SECONDS)
    new_scratch: bool = False
    hold: bool = False

    def _arguments(self, stage: Stage) -> dict[str, Any]:
        programs = [
            program for program in (self.script and stage.path(self.script), self.module, self.command) if program
        ]
        if len(programs) > 1:
            raise ConfigError("give only one of script, module and command")
        return {
            "program": programs[0] if programs else None,
            "args": list(map(stage.with_scratch, self.args)),
            "env": {name: stage.with_scratch(text) for name, text in self.env.items()}
            | ({HOLD: "1"} if self.hold else {}),
            "kwargs": None,
            "module": bool(self.module),
            "fork": not self.command,
            "keras_fixes": self.keras_fixes,
            "serve": self.serve,
            "sidecar": self.sidecar,
            "data_service": self.data_service,
            "gpus": self.gpus,
            "max_restarts": self.max_restarts,
            "restart": self.restart,
            "stall": self.stall,
            "grace": self.grace,
            "timeout": stage.timeout,
            "output": stage.output,
        }

    def check(self, stage: Stage) -> None:
        if stage.is_attached:
            raise ConfigError("a scenario launches only on a cluster of its own; use tfcluster launch --cluster")
        if self.hold and (stage.config.hosts or stage.config.slurm):
            raise ConfigError("only programs on this machine can be held", "hold")
        stage.roster.enlist(LaunchPlan.make(stage.config, **self._arguments(stage)).roles.data_tasks)
        stage.has_launched = True

    def run(self, stage: Stage) -> None:
        if self.new_scratch:
            stage.renew_scratch_folder()
        stage.last_run = stage.cluster.launch(**self._arguments(stage))
        stage.unawaited_runs.append(stage.last_run)
        stage.sidecars = Roles.of(stage.config, self.serve, self.sidecar).sidecars
        tasks = stage.cluster.state.tasks.values()
        stage.earlier_logs = {task.name: len(task.log_files) - 2 for task in tasks if task.is_program}
        if self.hold:
            stage.tripwire = stage.new_tripwire()
            stage.tripwire.await_standstill(DEFAULT_SECONDS)


class Wait(_WaitingStep, frozen=True):
    """Wait for the launched program, if there is one, and for asynchronous work."""

    def run(self, stage: Stage) -> None:
        began = time.monotonic()
        if stage.current_client and not stage.session_of(stage.current_client).is_closed:
            stage.current_client.wait()
        while stage.unawaited_runs:
            run = stage.unawaited_runs.pop(0)
            run.wait(stage.timeout and round(max(stage.timeout - (time.monotonic() - began), 0), 2))


class Sleep(_WaitingStep, frozen=True):
    """Do nothing for a while."""

    seconds: Duration

    def run(self, stage: Stage) -> None:
        time.sleep(min(self.seconds, stage.timeout or self.seconds))
        if stage.timeout and stage.timeout < self.seconds:
            raise RemoteError(f"The sleep did not finish in {stage.timeout:g} s.", Code.DEADLINE_EXCEEDED)


PROGRAM_STEPS: tuple[type[Step], ...] = (Launch, Wait, Sleep)
