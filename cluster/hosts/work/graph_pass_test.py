"""Tries the graph pass in a process of its own, which a build that it does not fit may crash."""

from multiprocessing.connection import Connection

from cluster.hosts.work.server import OwnWork


class GraphPassTest(OwnWork):
    def _work(self, control: Connection) -> None:
        from cluster.native.function_faults import self_test

        try:
            self_test()
            control.send(None)
        except Exception as error:
            control.send(str(error))
