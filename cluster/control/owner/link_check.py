"""Finds hosts that cannot reach each other before TensorFlow would wait for them without a word."""

import contextlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from cluster.control.owner.fabric import Fabric
from cluster.control.owner.sites import Site, Sites
from cluster.control.owner.slot import Slot
from cluster.errors import StartError

_LINKS_SHOWN = 6


def check_links(sites: Sites, fabric: Fabric, slots: Iterable[Slot], with_home: bool) -> None:
    """Only clients need the owner's machine: a launch works from outside the hosts' network."""
    home = sites.home
    in_use = {site.network for site in sites.remote if not site.is_lost} | ({home} if with_home else set())
    if len(in_use) < 2:
        return
    with contextlib.ExitStack() as cleanup:
        if fabric.is_tunnelled:
            doors = {site: address for site, address in fabric.gateways.items() if site in in_use}
            advice = "open one port on all hosts and give it as --gateway-port"
        else:
            doors = {slot.site.network: slot.address for slot in slots if not slot.site.is_lost}
            if with_home:
                cleanup.callback(home.host.release, port := home.host.reserve(0, True))
                doors[home] = f"{home.address}:{port}"
            doors = {site: address for site, address in doors.items() if site.host.takes_early_calls()}
            advice = "open the tasks' ports"
        with ThreadPoolExecutor(len(in_use)) as pool:
            found = pool.map(lambda caller: _broken_links(caller, doors), sorted(in_use, key=str))
            broken = [link for links in found for link in links]
    if broken:
        more = f"; and {len(broken) - _LINKS_SHOWN} more" if len(broken) > _LINKS_SHOWN else ""
        raise StartError(
            f"{'; '.join(broken[:_LINKS_SHOWN])}{more}.\n"
            f"If an address is wrong, as behind NAT, set that host's `address`. If there is a firewall, {advice}."
        )


def _broken_links(caller: Site, doors: Mapping[Site, str]) -> list[str]:
    callees = {address: site for site, address in doors.items() if site is not caller}
    reasons = caller.host.unreachable(list(callees))
    return [f"{caller} cannot reach {callees[address]} at {address} ({why})" for address, why in reasons.items()]
