"""Connects TensorFlow's own global context to a cluster, so that `tf.device("/job:worker/task:1")` works."""

import contextlib
import ctypes
import functools
import threading
from typing import Any

from cluster import protos
from cluster.client.attached import ctrl_c, dead_ends, gil
from cluster.client.calls.scheduler import in_background
from cluster.client.transport.connection import Connection, Settings
from cluster.client.transport.view import ClusterView
from cluster.errors import ClusterError, Code, ConfigError, RemoteError
from cluster.native.context import Context
from cluster.native.settings import allow_streaming, configure_this_process
from cluster.network.sockets import sever_calls_to
from cluster.topology.names import TaskName

# The name that the context has already. Under any other, tensors and variables made earlier would be lost.
NAME = TaskName("localhost:0")
_UPDATE_SECONDS = 60.0
_WATCH_SECONDS = 0.2


@functools.cache
def _adopt(python_context: Any) -> Connection:
    if python_context.get_server_def() or python_context._collective_ops_server_def:
        raise ClusterError("TensorFlow in this process is part of another cluster, which tfcluster did not attach")
    python_context.ensure_initialized()
    capsule = python_context._handle
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule))
    config = protos.parse("ConfigProto", python_context.config.SerializeToString())
    gil.release_in_function_calls(capsule, pointer)
    gil.release_in_conversions(python_context)
    dead_ends.explain(python_context)
    return Connection(Settings(NAME), Context(pointer), config)


class Attachment:
    """Updates go through the C API on a worker thread, since TensorFlow's Python calls would hold the GIL."""

    current: Attachment | None = None

    def __init__(self, view: ClusterView, cluster: object) -> None:
        # TensorFlow is imported first, so that it logs as its user has set it to.
        from tensorflow.python.eager import context

        if not context.executing_eagerly():
            raise ConfigError("attach_tensorflow() needs eager execution; call it outside any tf.function or graph")
        configure_this_process()
        self.view = view
        # Only so that it stays up for as long as TensorFlow is attached to it.
        self._cluster = cluster
        self._python_context = context.context()
        self._connection = _adopt(self._python_context)
        if Attachment.current:
            Attachment.current.close()
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._published: object = None
        view.admit_client(NAME)
        Attachment.current = self
        # On a stream, a function can overtake an earlier write with no error, and a call to a dead task hangs.
        allow_streaming(False)
        if not self._connection.context.id:
            # Tasks hear of the functions that ran earlier only if an update brings them in, and not from the start.
            self._connection.open(view, ())
            self.follow()
        self._connection.open(view, None)
        self.follow()
        ctrl_c.watch(_break_calls)
        threading.Thread(target=self._watch, name="tfcluster-attachment", daemon=True).start()

    def follow(self) -> None:
        update = in_background(self._update)
        if not update.wait(_UPDATE_SECONDS):
            raise RemoteError(f"{NAME} could not join the cluster in {_UPDATE_SECONDS:g} s.", Code.DEADLINE_EXCEEDED)
        if update.error:
            raise update.error

    def _update(self) -> None:
        from tensorflow.core.protobuf.tensorflow_server_pb2 import ServerDef

        with self._lock:
            if not self._closed.is_set():
                self._connection.follow()
            if self._published is not (server_def := self._connection.server_def):
                self._published = server_def
                self._python_context._server_def = ServerDef.FromString(server_def.SerializeToString())
                self._python_context._initialize_logical_devices()
                self._python_context._clear_caches()

    def _watch(self) -> None:
        """For changes made from another process."""
        version = -1
        while not self._closed.is_set():
            state = self.view.await_change(version, _WATCH_SECONDS)
            if state.stopped:
                return
            if state.version != version and self._connection.is_behind(state):
                with contextlib.suppress(RemoteError):
                    self.follow()
            version = state.version

    def break_calls(self, everywhere: bool) -> None:
        """Those to tasks that are in trouble. A healthy task may wait for one of those, and so can be cut off too."""
        state, members = self.view.state(), self._connection.joined
        troubled = [task for task, member in members.items() if not state.is_untouched(task, member.life)]
        if troubled:
            sever_calls_to([members[task].address for task in (members if everywhere else troubled)])

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._connection.close()
            Attachment.current = self._cluster = None
            allow_streaming(True)


def _break_calls(everywhere: bool) -> None:
    if attachment := Attachment.current:
        attachment.break_calls(everywhere)
