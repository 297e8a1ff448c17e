"""Stops TensorFlow from freeing what a server's collective manager, or its users, still need.

The request for a server's first context makes a new manager, which borrows that context's session and worker cache.
If two clients ask at once, the second frees the manager that the first goes on to use. An update frees the cache under
the manager, and the end of that context frees the session. Each would crash the task. These objects are small and
hold no tensor of an eager client, so none of their kind is ever freed.
"""

import ctypes

from cluster.native import abi

SYMBOLS = {
    "manager_vtable": "_ZTVN10tensorflow24RpcCollectiveExecutorMgrE",
    "legacy_session": "_ZN10tensorflow10SessionMgr13LegacySessionEv",
}
# A WorkerSession begins with two strings, then has a mutex that is all zeroes while free, and then its cache.
_WORDS_BEFORE_MUTEX = 8
# Entries of a vtable: what `delete` calls, and what the last shared_ptr calls on its control block.
_DELETE, _DISPOSE = 1, 2


def keep_alive(worker_env: int) -> None:
    abi.disable_virtual(abi.vtable(SYMBOLS["manager_vtable"]), _DELETE)
    # The control blocks' classes have no symbols, so they are found through the session that every server has.
    shared_pointer = (ctypes.c_size_t * 2)()
    abi.call(SYMBOLS["legacy_session"], shared_pointer, abi.word_at(worker_env + abi.WORD_BYTES))
    session, session_block = shared_pointer
    members = (ctypes.c_size_t * (_WORDS_BEFORE_MUTEX + 4)).from_address(session)
    _, cache_block, *_ = filter(None, members[_WORDS_BEFORE_MUTEX:])
    for block, held in ((session_block, "WorkerSession"), (cache_block, "WorkerFreeListCache")):
        assert held in abi.class_name(abi.word_at(block))
        abi.disable_virtual(abi.word_at(block), _DISPOSE)
