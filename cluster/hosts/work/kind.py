"""What a task does. The owner and the hosts ask its Work, and never look at which kind it is."""

from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import ClassVar, Literal, Protocol

type Preload = Literal["library", "tensorflow", "nothing"]
SCRATCH_FOLDER = "TFCLUSTER_SCRATCH"


class Work(Protocol):
    """Plain data, since it travels to the task's host and process."""

    # A program is part of a launch. It takes no work from clients, has a log for its stdout, starts a server when it
    # sees fit, and sends notices. Anything else answers once it is ready, and the owner waits for that.
    is_program: ClassVar[bool]
    # A private folder on its host, named by SCRATCH_FOLDER, that lasts as long as the cluster.
    needs_scratch_folder: ClassVar[bool]

    @property
    def preload(self) -> Preload:
        """What its fork server loads."""

    @property
    def environment(self) -> Mapping[str, str]:
        """Variables that are in place before that is loaded, over those of its job."""

    @property
    def may_need_setuid(self) -> bool:
        """If so its connections are relayed, since handing them over would disable setuid in it."""

    def run(self, control: Connection) -> None:
        """In the forked process, which ends when this does."""
