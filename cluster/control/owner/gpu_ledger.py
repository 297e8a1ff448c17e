"""Which GPUs of a host go to which task."""

from collections.abc import Iterable, Mapping

from cluster.control.owner.sites import Site
from cluster.control.owner.slot import Slot
from cluster.errors import StartError
from cluster.topology.config import ClusterConfig
from cluster.topology.job import Gpus
from cluster.topology.names import TaskName
from cluster.topology.roles import Roles


class GpuLedger:
    def __init__(self, config: ClusterConfig, slots: Mapping[TaskName, Slot]) -> None:
        self._config = config
        self._slots = slots

    def free(self, site: Site, roles: Roles, apart_from: TaskName | None = None) -> list[str]:
        """Those that are no task's own, and that no job shares."""
        taken = {gpu for slot in self._slots_at(site) if slot.name != apart_from for gpu in slot.gpus}
        for name, job in self._config.jobs.items():
            if not job.hosts or site.name in job.hosts:
                taken.update(roles.gpus_of(name, job).shared)
        indices = {_index_of(gpu, site) for gpu in taken}
        return [str(index) for index in range(len(site.gpus)) if index not in indices]

    def grant(self, slots: Iterable[Slot], roles: Roles) -> None:
        """A task keeps its GPUs from life to life. Raises StartError, with nothing changed, if some are missing."""
        changed = {slot: (slot.gpus_asked, slot.gpus) for slot in slots if _wanted(slot, roles) != slot.gpus_asked}
        try:
            for slot in changed:
                slot.gpus = ()
            for slot in changed:
                slot.gpus_asked, slot.gpus = _wanted(slot, roles), self._pick(slot, roles)
                self._check_one_view(slot)
        except StartError:
            for slot, before in changed.items():
                slot.gpus_asked, slot.gpus = before
            raise

    def _pick(self, slot: Slot, roles: Roles) -> tuple[str, ...]:
        wanted, site = _wanted(slot, roles), slot.site
        for gpu in wanted.shared:
            if _index_of(gpu, site) is None:
                raise StartError(f"{slot.name} wants the GPU {gpu}, but {site} has {_count(len(site.gpus))} for it")
        if not wanted.each:
            return wanted.shared
        if len(free := self.free(site, roles)) < wanted.each:
            left = f", of which other tasks leave {len(free)}" if len(free) < len(site.gpus) else ""
            has = _count(len(site.gpus))
            raise StartError(f"{slot.name} wants {_count(wanted.each)} of its own, but {site} has {has}{left}")
        return tuple(free[: wanted.each])

    def _check_one_view(self, slot: Slot) -> None:
        for other in self._slots.values() if self._config.in_process and slot.gpus else ():
            if other.gpus not in ((), slot.gpus):
                raise StartError(
                    f"{other.name} and {slot.name} cannot have different GPUs, since TensorFlow numbers them once for "
                    "a process. Give in-process tasks one shared list, such as gpus: [0, 1]."
                )

    def describe_unused(self, roles: Roles) -> str | None:
        slots = self._slots.values()
        # Whoever sets the variable has made their own choice.
        if any(slot.variables.get("CUDA_VISIBLE_DEVICES") is not None for slot in slots):
            return None
        sites = {slot.site for slot in slots}
        if not (unused := sum(len(self.free(site, roles)) for site in sites)):
            return None
        whose = f"on {len(sites)} hosts" if len(sites) > 1 else f"on {sites.copy().pop()}"
        total = sum(len(site.gpus) for site in sites)
        return f"unused: {unused} of the {_count(total)} {whose}; --gpus N gives each task N"

    def _slots_at(self, site: Site) -> list[Slot]:
        return [slot for slot in self._slots.values() if slot.site is site]


def _wanted(slot: Slot, roles: Roles) -> Gpus:
    return roles.gpus_of(slot.name.job, slot.job)


def _index_of(gpu: str, site: Site) -> int | None:
    if gpu.isdigit():
        return int(gpu) if int(gpu) < len(site.gpus) else None
    return next((index for index, names in enumerate(site.gpus) if gpu in names), None)


def _count(number: int) -> str:
    return "no GPU" if not number else "1 GPU" if number == 1 else f"{number} GPUs"
