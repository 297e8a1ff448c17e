"""The process that relays every RPC between tasks, and applies network faults to them.

It listens at the advertised address of each task on its host, where calls from other hosts come out of the tunnel.
"""

import asyncio
import functools
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from cluster import rpc
from cluster.errors import Code
from cluster.events import Call, Calls, Traffic
from cluster.native.settings import USER_AGENT_PREFIX
from cluster.network import messages
from cluster.network.channels import ANY_SIZE, BOOKKEEPER, CHANNEL_OPTIONS
from cluster.network.conditions import Conditions, RefusalError, is_spared
from cluster.network.meter import Meter
from cluster.network.orders import take_orders
from cluster.network.plan import Destination, RelayPlan
from cluster.network.sockets import sever
from cluster.topology.fault_kind import LinkFault

_NO_DEADLINE_SECONDS = 1e9
# By default gRPC cancels calls once a thousand are waiting, which one function's transfers can exceed.
_SERVER_OPTIONS = (*ANY_SIZE, *((f"grpc.server.max_pending_requests{kind}", 2**30) for kind in ("", "_hard_limit")))


class _Relay:
    """One call in flight."""

    def __init__(self, address: str, route: Destination, path: str, caller: str | None, peer: str) -> None:
        self.address = address
        self.route = route
        self.path = path
        self.method = path.rpartition("/")[2]
        self.caller = caller
        self.peer = peer
        self.is_spared = False
        self.refusal: RefusalError | None = None
        # When the request that is under way came, and its size.
        self.request: tuple[float, int] | None = None
        self._task = asyncio.current_task()

    def abort(self, refusal: RefusalError) -> None:
        if self._task and not self.refusal:
            self.refusal = refusal
            self._task.cancel()


class _Handlers(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, proxy: Proxy, address: str) -> None:
        self._proxy = proxy
        self._address = address

    def service(self, details: Any) -> Any:
        metadata = dict(details.invocation_metadata)
        caller = metadata.get("user-agent", "").partition(USER_AGENT_PREFIX)[2].partition(" ")[0] or None
        relay = functools.partial(self._proxy.relay, self._address, details.method, caller)
        if "Streaming" in details.method:
            return grpc.stream_stream_rpc_method_handler(functools.partial(relay, self._proxy.relay_stream))
        return grpc.unary_unary_rpc_method_handler(functools.partial(relay, self._proxy.relay_unary))


class Proxy:
    def __init__(self) -> None:
        self._plan = RelayPlan()
        self._conditions = Conditions()
        self._servers: dict[str, tuple[Any, int]] = {}
        self._channels: dict[object, Any] = {}
        self._relays: set[_Relay] = set()
        self._clients: dict[int | None, str] = {}
        self._peers: dict[str, dict[str, set[str | None]]] = {}
        self._meter = Meter()

    async def listen(self, host: str, port: int, keeper: int) -> None:
        """Serve an advertised address, beside its keeper. That stays open here too, or the server could outlive it."""
        address, options = f"{host}:{port}", (*_SERVER_OPTIONS, ("grpc.so_reuseport", 1))
        server = grpc.aio.server(handlers=[_Handlers(self, address)], options=options)
        server.add_insecure_port(address)
        await server.start()
        self._servers[address] = (server, keeper)

    async def unlisten(self, address: str) -> None:
        self._peers.pop(address, None)
        if address in self._servers:
            server, keeper = self._servers.pop(address)
            # Stopping alone says goodbye with an error, which gRPC logs in the process of each client.
            host = address.rpartition(":")[0]
            sever(_port_of(address), lambda own: bool(own.getpeername()) and own.getsockname()[0].endswith(host))
            await server.stop(None)
            os.close(keeper)

    async def follow(self, plan: RelayPlan) -> None:
        self._plan = plan
        self._clients = {route.context_id: route.task for route in plan.routes.values() if route.context_id}
        self._conditions.replace(plan.faults)
        for relay in self._relays:
            route = plan.routes.get(relay.address)
            if not (route and route.alive and route.life == relay.route.life):
                relay.abort(RefusalError(Code.UNAVAILABLE, f"{relay.route.task} is down"))
            elif not relay.is_spared and (refusal := self._conditions.cut(relay.caller, route.task)):
                relay.abort(refusal)
        in_use = {_channel_key(route) for route in plan.routes.values() if route.alive}
        for destination in self._channels.keys() - in_use:
            await self._channels.pop(destination).close()

    async def reset(self, link: LinkFault) -> None:
        """Break the link's calls in flight and its TCP connections."""
        for relay in self._relays:
            if link.covers(relay.caller, relay.route.task):
                relay.abort(RefusalError(Code.UNAVAILABLE, f"the connection to {relay.route.task} was reset"))
        for address, peers in self._peers.items():
            task = self._plan.routes[address].task if address in self._plan.routes else None
            chosen = [peer for peer, callers in peers.items() if any(link.covers(who, task) for who in callers)]
            if ports := {_port_of(peer) for peer in chosen if peers.pop(peer)}:
                sever(_port_of(address), lambda candidate: candidate.getpeername()[1] in ports)
        # Lets the other ends notice, so that their next call opens a new connection instead of failing.
        await asyncio.sleep(0.05)

    async def traffic(self) -> dict[tuple[str, str], Traffic]:
        return dict(self._meter.links)

    async def take_calls(self, go_on: bool) -> Calls:
        for relay in self._relays if not go_on else ():
            self._count(relay, "UNFINISHED")
        return self._meter.take(go_on)

    def _count(self, relay: _Relay, status: str, response: bytes = b"") -> None:
        if relay.request and relay.caller != BOOKKEEPER:
            (began, sent), caller = relay.request, relay.caller or "client"
            tensor = messages.tensor_bytes(relay.method, response)
            call = Call(
                caller, str(relay.route.task), relay.method, status, began, time.time(), sent, len(response), tensor
            )
            self._meter.add(call)
        relay.request = None

    async def relay(
        self,
        address: str,
        path: str,
        caller: str | None,
        forward: Callable[[_Relay, Any, Any], Awaitable[Any]],
        request: Any,
        context: Any,
    ) -> Any:
        route = self._plan.routes.get(address)
        if not (route and route.alive):
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"{route.task if route else address} is down")
        assert route
        relay = _Relay(address, route, path, caller, context.peer())
        self._relays.add(relay)
        try:
            return await forward(relay, request, context)
        except grpc.aio.AioRpcError as error:
            status = error.code(), error.details() or "", tuple(error.trailing_metadata() or ())
        except (RefusalError, asyncio.CancelledError) as error:
            refusal = error if isinstance(error, RefusalError) else relay.refusal
            if not refusal:
                self._count(relay, "CANCELLED")
                raise
            status = grpc.StatusCode[refusal.code], str(refusal), ()
        finally:
            self._relays.discard(relay)
        self._count(relay, status[0].name)
        await context.abort(*status)

    async def relay_unary(self, relay: _Relay, request: bytes, context: Any) -> bytes:
        await self._admit(relay, request)
        call = self._channel(relay.route).unary_unary(relay.path)(request, **_call_options(relay, context))
        # A task whose RecvTensor is cancelled aborts all later transfers of that client.
        response: bytes = await (asyncio.shield(call) if relay.method == "RecvTensor" else call)
        await self._carry_back(relay, response)
        return response

    async def relay_stream(self, relay: _Relay, requests: AsyncIterator[bytes], context: Any) -> None:
        call = self._channel(relay.route).stream_stream(relay.path)(**_call_options(relay, context))
        try:
            # TensorFlow answers each message of a stream with exactly one, so a failure hits only its own message.
            async for request in requests:
                await self._admit(relay, request)
                await call.write(request)
                if (response := await call.read()) is grpc.aio.EOF:
                    return
                await self._carry_back(relay, response)
                await context.write(response)
        except asyncio.InvalidStateError:
            raise RefusalError(Code.UNAVAILABLE, f"the stream to {relay.route.task} has ended") from None
        finally:
            call.cancel()

    async def _admit(self, relay: _Relay, request: bytes) -> None:
        relay.request = time.time(), len(request)
        # Clients and in-process tasks share one process, and so one user agent.
        relay.caller = (
            relay.caller
            or messages.receiver(relay.method, request)
            or self._clients.get(messages.context_id(relay.path, request))
        )
        relay.is_spared = is_spared(relay.method, request)
        self._peers.setdefault(relay.address, {}).setdefault(relay.peer, set()).add(relay.caller)
        if self._conditions.faults:
            if messages.updated_context_id(relay.method, request) in self._clients:
                await self._conditions.defer_update(relay.route.task)
            await self._conditions.admit(relay.caller, relay.route.task, relay.method, request)

    async def _carry_back(self, relay: _Relay, response: bytes) -> None:
        if self._conditions.faults and not relay.is_spared:
            await self._conditions.answer(relay.caller, relay.route.task, len(response))
        self._count(relay, "OK", response)

    def _channel(self, route: Destination) -> Any:
        if (destination := _channel_key(route)) not in self._channels:
            self._channels[destination] = grpc.aio.insecure_channel(f"ipv4:127.0.0.1:{route.port}", CHANNEL_OPTIONS)
        return self._channels[destination]


def _channel_key(route: Destination) -> object:
    return route.port, route.life


def _port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def _call_options(relay: _Relay, context: Any) -> dict[str, Any]:
    remaining = context.time_remaining()
    return {
        "timeout": remaining if remaining is not None and remaining < _NO_DEADLINE_SECONDS else None,
        "wait_for_ready": relay.route.patient,
    }


def main(descriptor: int, owner: int) -> None:
    async def serve() -> None:
        proxy, loop = Proxy(), asyncio.get_running_loop()

        def call(request: rpc.Request) -> Any:
            return asyncio.run_coroutine_threadsafe(rpc.on(proxy)(request), loop).result()

        await asyncio.to_thread(take_orders, descriptor, owner, call)

    asyncio.run(serve())
