"""Connects to many hosts, without more logins at once than an ssh server takes."""

import collections
import re
import time
from collections.abc import Sequence

from cluster.hosts.host import Notify
from cluster.hosts.remote.host import RemoteHost
from cluster.hosts.remote.reach import Reach

# Past ten that have not logged in yet, sshd drops connections at random, and all may pass through one bastion.
_LOGINS_AT_ONCE = 8
# Other people's logins count too.
_DROPPED = re.compile(r"(kex|ssh)_exchange_identification|MaxStartups")
_ATTEMPTS, _RETRY_SECONDS = 6, 0.2
_POLL_SECONDS = 0.005


def connect_all(reaches: Sequence[Reach], notify: Notify, by_ssh: bool) -> list[RemoteHost]:
    """Returns once each has passed its `greet`. Otherwise none stays connected."""
    waiting, hosts = collections.deque(range(len(reaches))), dict[int, RemoteHost]()
    under_way, attempts, not_before = set[int](), collections.Counter[int](), 0.0
    try:
        while waiting or under_way:
            while waiting and not (by_ssh and len(under_way) >= _LOGINS_AT_ONCE) and time.monotonic() > not_before:
                under_way.add(index := waiting.popleft())
                hosts[index] = RemoteHost(reaches[index].host.name, reaches[index].command, notify)
                attempts[index] += 1
            time.sleep(_POLL_SECONDS)
            for index in [index for index in under_way if hosts[index].has_answered]:
                under_way.remove(index)
                if _DROPPED.search(hosts[index].loss or "") and attempts[index] < _ATTEMPTS:
                    hosts.pop(index).close()
                    waiting.append(index)
                    not_before = time.monotonic() + _RETRY_SECONDS * attempts[index]
                else:
                    hosts[index].greet()
    except BaseException:
        for host in hosts.values():
            host.begin_closing()
        for host in hosts.values():
            host.close()
        raise
    return [hosts[index] for index in range(len(reaches))]
