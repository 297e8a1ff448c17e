"""The process that loads TensorFlow once, forks each task, and is the last to leave.

It stays single-threaded and never makes a device, so its children share no incarnation or random stream. Being
their parent, it can signal them with no risk of a reused pid. When its owner goes, for whatever reason, it kills
them and all that they started. Imports here are on the path of every start, so they are few.
"""

import ctypes
import gc
import marshal
import os
import select
import signal
import socket

from cluster.native import library

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_OWNER_CHECK_SECONDS, _WATCH_SECONDS = 0.25, 0.05
_CAUGHT = (signal.SIGCHLD, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
MAX_MESSAGE = 8192
_prctl = ctypes.CDLL(None).prctl


def main(descriptor: int, owner: int) -> None:
    channel = socket.socket(fileno=descriptor)
    preload = channel.recv(MAX_MESSAGE).decode()
    # Nothing loaded here is garbage, and looking for some takes a tenth of the time.
    gc.disable()
    if preload == "library":
        library.warm_up()
        library.warm_up_matmul()
    elif preload == "tensorflow":
        library.import_tensorflow()
    from cluster.hosts.fork import task_process

    # Each task would otherwise import its work anew.
    __import__("cluster.hosts.work.server" if preload == "library" else "cluster.hosts.work.program")
    if preload != "library":
        from cluster.hosts.fork import sources

        for source in sources.of_this_process().items():
            channel.send(marshal.dumps((0, "loaded", source)))
    # It may outlive the folder that it was started in.
    os.chdir("/")
    server = _ForkServer(channel, owner, runs_programs=preload != "library")
    # The collector would otherwise write to every object's page, and each child would get its own copy.
    gc.freeze()
    gc.enable()
    descriptors = server.serve()
    task_process.run(*descriptors)


class _ForkServer:
    def __init__(self, channel: socket.socket, owner: int, runs_programs: bool) -> None:
        self._channel = channel
        self._owner = owner
        self._families = None
        if runs_programs:
            from cluster.hosts.fork.families import Families

            self._families = Families(self._tell)
        self._lives: dict[int, int] = {}
        self._scratch_folders: set[str] = set()
        self._wakeup, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def serve(self) -> list[int]:
        """Returns only in a new child, with that child's descriptors."""
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        for number in _CAUGHT:
            signal.signal(number, lambda *_: None)
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        poll.register(self._wakeup, select.POLLIN)
        try:
            # The channel alone would not do: a forked copy of a dead owner can keep it open.
            while os.getppid() == self._owner:
                is_watching = self._families and self._families.needs_watching
                ready = dict(poll.poll((_WATCH_SECONDS if is_watching else _OWNER_CHECK_SECONDS) * 1000))
                if self._wakeup in ready:
                    for received in set(os.read(self._wakeup, 4096)):
                        if self._families and received != signal.SIGCHLD:
                            self._families.hear(received)
                    self._collect()
                if self._families:
                    self._families.watch()
                if self._channel.fileno() in ready:
                    message, descriptors, _, _ = socket.recv_fds(self._channel, MAX_MESSAGE, 5)
                    if not message:
                        break
                    if self._obey(marshal.loads(message), descriptors):
                        return descriptors
        except ConnectionError:
            pass
        self._leave()
        os._exit(0)

    def _obey(self, message: tuple[str, int, int] | tuple[str, str, int], descriptors: list[int]) -> bool:
        match message:
            case "fork", int(life), _:
                return self._fork(life, descriptors)
            case "signal", int(life), number:
                if not (self._families and self._families.signal(life, number)):
                    for pid in [pid for pid, known in self._lives.items() if known == life]:
                        self._signal(pid, number)
            case "warn", int(life), number if self._families:
                self._families.warn(life, number)
            case "scratch", str(folder), in_use:
                (self._scratch_folders.add if in_use else self._scratch_folders.discard)(folder)
            case "retire", _, _:
                self._scratch_folders.clear()
        return False

    def _fork(self, life: int, descriptors: list[int]) -> bool:
        parent = os.getpid()
        # Until the child has dropped this process's handlers, a signal for it would be taken for one to us.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            pid = os.fork()
        except OSError as error:
            self._tell(life, "lost", f"could not be forked: {error.strerror}")
        else:
            if pid == 0:
                self._become_task(parent)
                return True
            self._lives[pid] = life
            if self._families:
                self._families.add(life, pid)
            self._tell(life, "spawned", pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        for descriptor in descriptors:
            os.close(descriptor)
        return False

    def _become_task(self, parent: int) -> None:
        # Only the child can do this safely: the parent would be refused once the child had called exec.
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        # Daemons that the task starts stay below it, and so come to the fork server only when the task ends.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        signal.set_wakeup_fd(-1)
        for number in _CAUGHT:
            signal.signal(number, signal.SIG_DFL)
        self._channel.close()
        os.close(self._wakeup)
        os.close(self._wakeup_writer)

    def _signal(self, pid: int, number: int) -> None:
        if number == signal.SIGABRT:
            import resource

            # An abort asks for stacks, not for a core file of gigabytes.
            resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
        try:
            os.killpg(pid, number)
        except ProcessLookupError:
            # It has not made its group yet, or has left it.
            os.kill(pid, number)

    def _collect(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                return
            if not pid:
                return
            if pid not in self._lives:
                continue
            if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                if not (self._families and self._families.is_our_pause(self._lives[pid])):
                    self._tell(self._lives[pid], "paused" if os.WIFSTOPPED(status) else "resumed", None)
            elif self._families:
                self._families.on_exit(self._lives.pop(pid), os.waitstatus_to_exitcode(status))
            else:
                self._tell(self._lives.pop(pid), "exited", os.waitstatus_to_exitcode(status))

    def _leave(self) -> None:
        for pid in self._lives:
            os.kill(pid, signal.SIGKILL)
        for pid in self._lives:
            os.waitpid(pid, 0)
        if self._families:
            self._families.close()
        for folder in self._scratch_folders:
            import shutil

            shutil.rmtree(folder, ignore_errors=True)

    def _tell(self, life: int, kind: str, value: int | str | None) -> None:
        self._channel.send(marshal.dumps((life, kind, value)))
