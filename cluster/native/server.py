"""TensorFlow's GrpcServer."""

import ctypes
import os

from cluster.native import abi, collectives, request_pool
from cluster.native.abi import STRING
from cluster.native.library import api, load

_SYMBOLS = {
    "construct_server_def": "_ZN10tensorflow9ServerDefC1EPN6google8protobuf5ArenaE",
    "parse": "_ZN6google8protobuf11MessageLite14ParseFromArrayEPKvi",
    "construct": "_ZN10tensorflow10GrpcServerC1ERKNS_9ServerDefEPN3tsl3EnvE",
    "initialise": "_ZN10tensorflow10GrpcServer4InitERKNS_17GrpcServerOptionsE",
    "start": "_ZN10tensorflow10GrpcServer5StartEv",
    "stats": f"_ZN10tensorflow24CreateNoOpStatsPublisherERK{STRING}RKNS_17BuildGraphOptionsERKNS_14SessionOptionsE",
    "manage_stats": "_ZNSt14_Function_base13_Base_managerIPFSt10unique_ptrIN10tensorflow23StatsPublisherInterfaceESt14"
    f"default_deleteIS3_EERK{STRING}RKNS2_17BuildGraphOptionsERKNS2_14SessionOptionsEEE10_M_managerERSt9_Any_data"
    "RKSO_St18_Manager_operation",
    "invoke_stats": "_ZNSt17_Function_handlerIFSt10unique_ptrIN10tensorflow23StatsPublisherInterfaceESt14default_delete"
    f"IS2_EERK{STRING}RKNS1_17BuildGraphOptionsERKNS1_14SessionOptionsEEPSK_E9_M_invokeERKSt9_Any_dataSD_SG_SJ_",
}
# Several times the size of a GrpcServer or a ServerDef.
_OBJECT_WORDS = 512
# With one, thousands of transfers at once take half as long again.
_MIN_SERVING_THREADS, _MAX_SERVING_THREADS = 2, 4
# Where the C API is all there is, the pool for requests cannot grow, so it starts large.
_FIXED_REQUEST_THREADS = 512


class _Options(ctypes.Structure):
    """GrpcServerOptions, as in grpc_server_lib.h. Zeroes are empty functions, for which it has defaults."""

    _fields_ = (
        ("factories", abi.WORD * 16),
        ("stats_factory", abi.WORD * 4),
        ("queue_depth_buckets", abi.WORD),
        ("queue_depth_bucket_count", ctypes.c_size_t),
        ("queue_depth_nodes", abi.WORD * 2),
        ("queue_depth_load_factor", ctypes.c_float),
        ("queue_depth_next_resize", ctypes.c_size_t),
        ("queue_depth_single_bucket", abi.WORD),
        ("serving_threads", ctypes.c_int),
        ("local_devices", abi.WORD),
    )


def start_server(server_def: bytes) -> request_pool.RequestPool | None:
    """Serve on background threads until the process ends: TensorFlow cannot stop a started server."""
    if abi.offers([*_SYMBOLS.values(), *request_pool.SYMBOLS.values(), *collectives.SYMBOLS.values()]):
        return _start_sized(server_def)
    from cluster import protos

    definition = protos.parse("ServerDef", server_def)
    definition.default_session_config.inter_op_parallelism_threads = _FIXED_REQUEST_THREADS
    server_def = definition.SerializeToString()
    api.TF_ServerStart(api.TF_NewServer(server_def, len(server_def)))
    return None


def _start_sized(server_def: bytes) -> request_pool.RequestPool:
    """What TF_NewServer does, but with fewer than its 8 serving threads. Each fills 4 MB with calls that it awaits."""
    parsed, server = abi.never_freed([0] * _OBJECT_WORDS), abi.never_freed([0] * _OBJECT_WORDS)
    abi.call(_SYMBOLS["construct_server_def"], parsed, None)
    abi.call(_SYMBOLS["parse"], parsed, server_def, len(server_def))
    abi.call(_SYMBOLS["construct"], server, parsed, abi.call(abi.DEFAULT_ENVIRONMENT))

    threads = min(max(len(os.sched_getaffinity(0)) // 4, _MIN_SERVING_THREADS), _MAX_SERVING_THREADS)
    options = _Options(queue_depth_bucket_count=1, queue_depth_load_factor=1, serving_threads=threads)
    options.queue_depth_buckets = ctypes.addressof(options) + _Options.queue_depth_single_bucket.offset
    stats, manage, invoke = (abi.address_of(load()[_SYMBOLS[n]]) for n in ("stats", "manage_stats", "invoke_stats"))
    options.stats_factory[:] = stats, 0, manage, invoke
    abi.call_checked(_SYMBOLS["initialise"], server, ctypes.byref(options))
    pool = request_pool.RequestPool(server)
    collectives.keep_alive(pool.worker_env)
    abi.call_checked(_SYMBOLS["start"], server)
    return pool
