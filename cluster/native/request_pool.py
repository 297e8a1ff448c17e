"""Gives a server as many threads for eager requests as it has requests.

A request holds its thread until its op ends. With TensorFlow's fixed pool, enough blocked dequeues, locks or receives
keep out the very request that would free them.
"""

import ctypes
import os
import threading
import time

from cluster.native import abi
from cluster.native.library import api

SYMBOLS = {
    "fixed_pool": "_ZN10tensorflow11ComputePoolERKNS_14SessionOptionsE",
    "service_vtable": "_ZTVN10tensorflow5eager20GrpcEagerServiceImplE",
    "growing_pool_vtable": "_ZTVN10tensorflow4data19UnboundedThreadPoolE",
    "wrap_pool": "_ZN3tsl6thread10ThreadPoolC1EPNS0_19ThreadPoolInterfaceE",
    "destroy_queue": "_ZN3tsl18UnboundedWorkQueueD1Ev",
    "construct_queue": "_ZN3tsl18UnboundedWorkQueueC1EPNS_3EnvESt17basic_string_viewIcSt11char_traitsIcEE"
    "RKNS_13ThreadOptionsE",
}
# In a GrpcServer, the eager service comes this many words after the WorkerEnv's last member, which is its pool.
_SERVICE_AFTER_POOL = 6
# Several times the size of a ThreadPool or an UnboundedThreadPool.
_POOL_WORDS = 128
_SPARE_THREADS = 16


class RequestPool:
    """For a GrpcServer that is initialised and not yet started.

    Only the eager service gets it, through a WorkerEnv of its own. The other services never block, and a burst of
    transfers would only start hundreds of threads.
    """

    def __init__(self, server: ctypes.Array[ctypes.c_void_p]) -> None:
        # The options are read only if the pool has yet to be made.
        position = server[:].index(abi.call(SYMBOLS["fixed_pool"], api.TF_NewSessionOptions()))
        service = (ctypes.c_size_t * 2).from_address(server[position + _SERVICE_AFTER_POOL] or 0)
        assert service[0] == abi.vtable(SYMBOLS["service_vtable"])
        first = (service[1] - ctypes.addressof(server)) // abi.WORD_BYTES
        self._worker_env = abi.never_freed([word or 0 for word in server[first : position + 1]])
        self._queue = self._install()
        self._fewest_threads = _thread_count()
        service[1] = self.worker_env

    @property
    def worker_env(self) -> int:
        return ctypes.addressof(self._worker_env)

    def _install(self) -> int:
        """Have later requests use a new pool. Returns its UnboundedWorkQueue."""
        threads = abi.never_freed([abi.vtable(SYMBOLS["growing_pool_vtable"])] + [0] * _POOL_WORDS)
        queue, environment = ctypes.addressof(threads) + abi.WORD_BYTES, abi.call(abi.DEFAULT_ENVIRONMENT)
        name = ctypes.create_string_buffer(b"request", len("request"))
        # ThreadOptions: the default stack and guard sizes, and no NUMA node.
        options = (ctypes.c_int64 * 3)(0, 0, -1)
        abi.call(SYMBOLS["construct_queue"], queue, environment, len(name), name, options)
        pool = abi.never_freed([0] * _POOL_WORDS)
        abi.call(SYMBOLS["wrap_pool"], pool, threads)
        self._worker_env[-1] = ctypes.addressof(pool)
        return queue

    def shrink(self) -> None:
        """A pool never ends an idle thread, so one that has grown is replaced. Its threads end as their requests do."""
        count = _thread_count()
        self._fewest_threads = min(self._fewest_threads, count)
        if count > self._fewest_threads + _SPARE_THREADS:
            self._fewest_threads = count
            old, self._queue = self._queue, self._install()
            threading.Thread(target=_retire, args=(old,), daemon=True).start()


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def _retire(queue: int) -> None:
    # A request that no thread has taken yet would be dropped. In many short sleeps, a pause cannot use up this wait.
    for _ in range(200):
        time.sleep(0.01)
    abi.call(SYMBOLS["destroy_queue"], queue)
