"""Makes TensorFlow itself fail while it prepares a function: in a graph pass, or while building a kernel.

The pass is a C++ `GraphOptimizationPass` laid out by hand, which depends on a private ABI. Run `self_test` in a
process that may crash before relying on it. The kernel needs only the public C API.
"""

import ctypes
import functools
import os
import platform
import threading
from collections.abc import Mapping
from typing import Any

from cluster import protos
from cluster.errors import Code
from cluster.faults.fail_graph_pass import FailGraphPass
from cluster.faults.fail_kernel import FailKernel
from cluster.faults.function_failure import FunctionFailure
from cluster.native.abi import WORD, address_of, call, never_freed, word_at
from cluster.native.library import NativeError, api, load, take_buffer
from cluster.topology.names import TaskName, tasks_mentioned

FAILING_KERNEL_OP = "Timestamp"
_GRAPH_OFFSET, _DEVICE_OFFSET = 72, 96
_PRE_PLACEMENT = 0
# The registry has no lock. A phase of its own adds a map node, where a shared one could move a vector being read.
_PHASE = -7
_BOOKKEEPING_OPS = {"_Arg", "_Retval", "NoOp"}
_SYMBOLS = {
    "registry": "_ZN10tensorflow24OptimizationPassRegistry6GlobalEv",
    "register": "_ZN10tensorflow24OptimizationPassRegistry8RegisterENS0_8GroupingEiSt10unique_ptrINS_"
    "21GraphOptimizationPassESt14default_deleteIS3_EE",
    "device_name": "_ZNK10tensorflow6Device4nameB5cxx11Ev",
    "to_graph_def": "_ZNK10tensorflow5Graph15ToGraphDefDebugEv",
    "to_buffer": "_ZN10tensorflow15MessageToBufferERKN6google8protobuf11MessageLiteEP9TF_Buffer",
    "destroy_graph_def": "_ZN10tensorflow8GraphDefD1Ev",
    "return_ok": "_ZN10tensorflow6Device17MaybeRewriteGraphEPSt10unique_ptrINS_5GraphESt14default_deleteIS2_EE",
}
_lock = threading.Lock()
_armed: dict[int, FailGraphPass] = {}
_lives: dict[int, set[int]] = {}


def _call(name: str, *arguments: Any) -> int:
    return call(_SYMBOLS[name], *arguments)


@functools.cache
def _ok_word() -> int:
    """How an absl::Status says OK, which differs between versions."""
    return word_at(api.TF_NewStatus())


def _log_and_make_status(fault: FunctionFailure) -> int:
    os.write(2, f"tfcluster: {fault.stage} fails on {fault.task} in pid {os.getpid()}: {fault.message!r}\n".encode())
    status = api.TF_NewStatus()
    text = f"{fault.message} {fault.mark}, pid {os.getpid()}]"
    api.TF_SetStatus(status, fault.code.number, text.encode(errors="replace").replace(b"\0", b"\\0"))
    return int(status)


def _read_graph(options: int) -> protos.Proto:
    graph_def, status, buffer = ctypes.create_string_buffer(1024), WORD(), api.TF_NewBuffer()
    _call("to_graph_def", graph_def, word_at(word_at(options + _GRAPH_OFFSET)))
    _call("to_buffer", ctypes.byref(status), graph_def, buffer)
    _call("destroy_graph_def", graph_def)
    return protos.parse("GraphDef", take_buffer(buffer))


def _fault_for(options: int) -> FailGraphPass | None:
    device = word_at(options + _DEVICE_OFFSET)
    here = tasks_mentioned(ctypes.string_at(word_at(_call("device_name", device))).decode()) if device else []
    for fault in list(_armed.values()):
        if fault.task in here:
            graph = _read_graph(options)
            for node in (*graph.node, *(node for function in graph.library.function for node in function.node_def)):
                placed_here = tasks_mentioned(node.device) in ([], here)
                if placed_here and node.op not in _BOOKKEEPING_OPS and fault.node in (None, node.name):
                    return fault
    return None


def _run_pass(result: int, _this: int, options: int) -> int:
    WORD.from_address(result).value = _ok_word()
    if fault := _fault_for(options):
        # An absl::Status is one word, which moves out of the TF_Status here.
        status = _log_and_make_status(fault)
        WORD.from_address(result).value = word_at(status)
        WORD.from_address(status).value = _ok_word()
        api.TF_DeleteStatus(status)
    return result


_RUN_PASS = ctypes.CFUNCTYPE(WORD, WORD, WORD, WORD)(_run_pass)


@functools.cache
def _register_pass() -> tuple[ctypes.Array[ctypes.c_void_p], int]:
    """The vtable, whose last entry is `Run`, and a native `Run` that does nothing."""
    idle = address_of(load()[_SYMBOLS["return_ok"]])
    vtable = never_freed([0, 0, idle, idle, idle])
    # The vtable pointer, then an empty libstdc++ string, whose data lies inside itself.
    instance = never_freed([ctypes.addressof(vtable) + 16, 0, 0, 0, 0])
    instance[1] = ctypes.addressof(instance) + 24
    unique_pointer = WORD(ctypes.addressof(instance))
    _call("register", _call("registry"), _PRE_PLACEMENT, _PHASE, ctypes.byref(unique_pointer))
    return vtable, idle


def kernel_label(fault_id: int) -> str:
    return f"tfcluster_fault_{fault_id}"


_kernel_constructors: dict[int, Any] = {}


def register_failing_kernel(fault_id: int, fault: FailKernel) -> None:
    """A kernel that only a node with this fault's label gets. The client needs it too, to place that node."""

    def construct(construction: int) -> None:
        status = _log_and_make_status(fault)
        api.TF_OpKernelConstruction_Failure(construction, status)
        api.TF_DeleteStatus(status)

    with _lock:
        if fault_id not in _kernel_constructors:
            constructor = _kernel_constructors[fault_id] = ctypes.CFUNCTYPE(WORD, WORD)(construct)
            builder = api.TF_NewKernelBuilder(FAILING_KERNEL_OP.encode(), b"CPU", constructor, None, None)
            api.TF_KernelBuilder_Label(builder, kernel_label(fault_id).encode())
            api.TF_RegisterKernelBuilder(kernel_label(fault_id).encode(), builder)


def arm(life: int, faults: Mapping[int, FunctionFailure]) -> None:
    """Make `faults` the ones in force for one server of this process."""
    for fault_id, fault in faults.items():
        if isinstance(fault, FailKernel):
            register_failing_kernel(fault_id, fault)
    passes = {fault_id: fault for fault_id, fault in faults.items() if isinstance(fault, FailGraphPass)}
    with _lock:
        earlier = _lives.pop(life, set())
        if passes:
            _lives[life] = set(passes)
        _armed.update(passes)
        for fault_id in earlier - passes.keys():
            _armed.pop(fault_id, None)
        if passes or earlier:
            vtable, idle = _register_pass()
            # While nothing is armed, no Python runs on TensorFlow's threads.
            vtable[4] = address_of(_RUN_PASS) if _armed else idle


def self_test() -> None:
    """Raises, or crashes, unless the pass fails a local function when armed for it, and only then."""
    from cluster.native.context import Context

    if platform.machine() != "x86_64":
        raise RuntimeError(f"the pass needs x86-64, and this is {platform.machine()}")
    task = TaskName("localhost:0")
    context = Context.create(protos.new("ConfigProto", device_count={"GPU": 0}).SerializeToString(), False)
    for name, node, fails in (("other_node", "absent", False), ("this_node", "clock", True)):
        function = protos.new(
            "FunctionDef",
            signature={"name": name, "output_arg": [{"name": "now", "type": "DT_DOUBLE"}]},
            node_def=[{"name": "clock", "op": "Timestamp"}],
            ret={"now": "clock:ts:0"},
        )
        context.add_function(function.SerializeToString())
        arm(0, {0: FailGraphPass(task=task, code=Code.DATA_LOSS, message="self-test", node=node)})
        try:
            context.execute(name, "", (), (), 1)
            failed = False
        except NativeError as error:
            failed = error.code is Code.DATA_LOSS and "self-test" in str(error)
        if failed != fails:
            raise RuntimeError("the pass did not act as it was armed to")
