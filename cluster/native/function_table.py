"""Stops TensorFlow from moving a context's table of remote functions while calls are reading it.

The table is a std::vector, and a call goes on using its entry after it has let go of the lock. So a function's first
call, which adds an entry, can crash another thread's call. A table that has room from the start never moves.
"""

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cluster.native import abi
from cluster.native.library import load

_SYMBOLS = {
    "runtime_vtable": "_ZTVN10tensorflow5eager34EagerClusterFunctionLibraryRuntimeE",
    "remote_devices": "_ZNK10tensorflow5eager34EagerClusterFunctionLibraryRuntime17remote_device_mgrEv",
}
# remote_device_mgr() is the last entry of that vtable. It is called while a context is set up, before any function.
_REMOTE_DEVICES = 6
# The vtable pointer, three members and a mutex.
_WORDS_BEFORE_TABLE = 5
# 10 MB of addresses, which take no memory until they are used. An entry is 80 bytes.
_TABLE_BYTES = 2**17 * 80
_lock = threading.Lock()
_open_blocks = 0


@functools.cache
def _plain_vtable() -> int:
    """A copy that keeps TensorFlow's method, with the two words of type information that lie before it."""
    table = abi.vtable(_SYMBOLS["runtime_vtable"])
    words = [abi.word_at(table + index * abi.WORD_BYTES) for index in range(-2, _REMOTE_DEVICES)]
    copy = abi.never_freed([*words, abi.address_of(load()[_SYMBOLS["remote_devices"]])])
    return ctypes.addressof(copy) + 2 * abi.WORD_BYTES


def _reserve(runtime: int) -> int:
    # Only once. An update calls this method under a lock that a thread with the GIL may be waiting for.
    abi.WORD.from_address(runtime).value = _plain_vtable()
    # Where its entries begin, where they end, and where its memory ends.
    table = (ctypes.c_size_t * 3).from_address(runtime + _WORDS_BEFORE_TABLE * abi.WORD_BYTES)
    if not any(table) and (memory := abi.call("malloc", _TABLE_BYTES)):
        table[:] = [memory, memory, memory + _TABLE_BYTES]
    return abi.call(_SYMBOLS["remote_devices"], runtime)


_RESERVE = ctypes.CFUNCTYPE(abi.WORD, abi.WORD)(_reserve)


def _count_block(change: int) -> None:
    global _open_blocks
    if abi.offers(_SYMBOLS.values()):
        with _lock:
            _open_blocks += change
            method = _RESERVE if _open_blocks else load()[_SYMBOLS["remote_devices"]]
            abi.replace_virtual(abi.vtable(_SYMBOLS["runtime_vtable"]), _REMOTE_DEVICES, method)


@contextmanager
def reserving() -> Iterator[None]:
    """Gives room to each context that is set up in this process during the block, on its servers too.

    It does not stay on, since it needs the GIL, which TensorFlow's own Python holds while it waits for a server.
    """
    _count_block(1)
    try:
        yield
    finally:
        _count_block(-1)
