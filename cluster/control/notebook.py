"""Keeps IPython's history of outputs from holding on to clusters that their user has let go of.

`Out` keeps every value that a cell has shown. So each run of a cell that shows its cluster would leave one running.
"""

import itertools
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

_HISTORY_NAME = re.compile(r"_{1,3}|_\d+|Out|_oh")
_ITEMS_LOOKED_AT = 100


class OutputHistory:
    """`cluster_of` gives the cluster that a value keeps running, if it does."""

    def __init__(self, cluster_of: Callable[[object], object]) -> None:
        self._cluster_of = cluster_of
        self._shell: Any = None
        self._newest: Callable[[], object] = lambda: None

    def note(self, new_cluster: object) -> None:
        self._newest = weakref.ref(new_cluster)
        if not self._shell and (get_ipython := getattr(sys.modules.get("IPython"), "get_ipython", None)):
            self._shell = get_ipython()
            if self._shell:
                self._shell.events.register("post_run_cell", self._forget_the_unused)

    def _forget_the_unused(self, _result: object = None) -> None:
        """Only outputs that belong to an earlier cluster, to which no variable refers, nor an item of one."""
        shell, outputs = self._shell, self._shell.history_manager.output_hist
        variables = [value for name, value in list(shell.user_ns.items()) if not _HISTORY_NAME.fullmatch(name)]
        for value in [value for value in variables if type(value) in (list, tuple, dict)]:
            variables += itertools.islice(value.values() if type(value) is dict else value, _ITEMS_LOOKED_AT)
        in_use = {None, self._newest(), *map(self._cluster_of, variables)}
        for number, output in list(outputs.items()):
            if self._cluster_of(output) not in in_use:
                del outputs[number]
                for names in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
                    names.update({name: None for name in ("_", "__", "___", f"_{number}") if names.get(name) is output})
