"""Builds the transport that the settings name."""

from kvbaton_core.kv.grpc_transport import GrpcTransport
from kvbaton_core.kv.memory import KvMemory
from kvbaton_core.kv.nixl_transport import NixlTransport
from kvbaton_core.kv.ray_transport import RayTransport
from kvbaton_core.kv.transport import Transport
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.settings import TransportName


def load_transport(name: TransportName, memory: KvMemory, peering: Peering) -> Transport:
    if name == "ray":
        return RayTransport(memory, peering)
    if name == "nixl" and not memory.format.direct:  # an engine that has NIXL of its own needs only its tickets carried
        return NixlTransport(memory, peering)
    return GrpcTransport(memory, peering)
