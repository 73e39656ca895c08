"""Builds the transport that the settings name."""

from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.grpc_transport import GrpcTransport
from kvbaton_core.kv.nixl_transport import NixlTransport
from kvbaton_core.kv.ray_transport import RayTransport
from kvbaton_core.kv.transport import ChunkTransport
from kvbaton_core.peers import Peering
from kvbaton_core.settings import TransportName


def load_transport(name: TransportName, kv_format: KvFormat, peering: Peering) -> ChunkTransport:
    if name == "ray":
        return RayTransport(kv_format)
    return NixlTransport(kv_format, peering) if name == "nixl" else GrpcTransport(kv_format, peering)
