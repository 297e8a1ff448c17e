"""Calls on a cluster that is running."""

import json

from benchmarks.measure import OURS, alternate, contender, rows

SIZES = {"512 KB": (2**19, 100), "48 MB": (48 * 10**6, 3), "200 MB": (200 * 10**6, 1)}
TRANSFERS = ("upload", "download", "copy")
STOCK = "Stock TensorFlow"


def ours(**options):
    return contender("ours", json.dumps(options))


def stock(own_host="127.0.0.1", places=(("127.0.0.1", []),) * 2):
    return contender("stock", json.dumps([own_host, places]))


def compare(work, clients, *request, rounds=5):
    return rows(work, alternate({name: ask(*request) for name, ask in clients.items()}, rounds))


def ops_and_transfers():
    with ours() as us, stock() as them, contender("tcp") as tcp:
        both = {OURS: us, STOCK: them}
        yield from compare("A small op and its fetch", both, "op", rounds=9)
        for how in ("synchronous", "asynchronous"):
            yield from compare(f"500 dependent ops, one by one, {how}", both, "one_by_one", how == "asynchronous")
        yield from compare("The same as a function, with its tracing", {OURS: us, "`tf.function`": them}, "first_call")
        for label, (size, times) in SIZES.items():
            for kind in TRANSFERS:
                limit = {"Plain TCP": tcp} if (kind, label) == ("copy", "48 MB") else {}
                yield from compare(f"{kind.title()} {label}", both | limit, "transfer", kind, size, times)


def restart():
    with ours() as us, stock() as them:
        yield from compare(
            "Kill to first op after a restart", {OURS: us, "A new stock server and an update": them}, "restart"
        )


def fresh_cluster():
    with ours() as us, stock() as them:
        clients = {OURS: us, "`create_local_cluster(4, 0)` and connecting": them}
        yield from compare("A fresh 4-worker `tf_cluster` and its client", clients, "fresh", rounds=9)


def proxy():
    with ours(network="proxied") as proxied, ours() as direct:
        clients = {OURS: proxied, "tfcluster, direct": direct}
        yield from compare("Proxied: a small op and its fetch", clients, "op")
        for kind in TRANSFERS:
            yield from compare(f"Proxied: {kind} 48 MB", clients, "transfer", kind, *SIZES["48 MB"])
