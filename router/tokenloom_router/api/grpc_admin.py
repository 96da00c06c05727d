"""tokenloom.v1.Admin."""

from tokenloom.v1 import admin_pb2 as pb
from tokenloom.v1 import admin_pb2_grpc as pb_grpc
from tokenloom_router.adapters import Adapters
from tokenloom_router.api import grpc_messages as messages
from tokenloom_router.api.grpc_errors import Context, serving
from tokenloom_router.errors import SwitchedOffError
from tokenloom_router.service import Gate, Service


class Admin(pb_grpc.AdminServicer):
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.LoadAdapterResponse:
        async with serving(self._gate, context) as service:
            adapter = await _adapters(service).load(request.name, request.source)
            return pb.LoadAdapterResponse(adapter=messages.adapter_info(service, adapter))

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        async with serving(self._gate, context) as service:
            _adapters(service).unload(request.name)
            return pb.UnloadAdapterResponse()


def _adapters(service: Service) -> Adapters:
    if not service.deployment.runtime_adapters:
        raise SwitchedOffError("adapters can be loaded and unloaded only on a server started with --runtime-adapters")
    return service.adapters
