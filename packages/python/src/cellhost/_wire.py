"""The API's messages, built from its descriptors.

Code from protoc would tie the package to one version of protobuf, and would clash with stubs of the user's own.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

__all__ = ["agents", "cells", "method", "status"]

_pool = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("api.binpb").read_bytes()).file:
    _pool.Add(_file)


def _module(path: str) -> Any:
    file = _pool.FindFileByName(path)
    members: dict[str, Any] = {
        name: message_factory.GetMessageClass(message) for name, message in file.message_types_by_name.items()
    }
    for name, enum in file.enum_types_by_name.items():
        members[name] = EnumTypeWrapper(enum)
        members.update((value.name, value.number) for value in enum.values)
    return SimpleNamespace(**members)


def method(name: str) -> MethodDescriptor:
    """Finds an RPC by a name such as `CellService.Run`."""
    found: MethodDescriptor = _pool.FindMethodByName(f"cellhost.v1.{name}")
    return found


status = _module("status.proto")
if TYPE_CHECKING:
    from cellhost_stubs import agent_service_pb2 as agents
    from cellhost_stubs import cell_service_pb2 as cells
else:
    cells = _module("cellhost/v1/cell_service.proto")
    agents = _module("cellhost/v1/agent_service.proto")
