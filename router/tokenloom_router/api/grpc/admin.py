"""tokenloom.v1.Admin."""

from collections.abc import Callable

from tokenloom.v1 import admin_pb2 as pb
from tokenloom.v1 import admin_pb2_grpc as pb_grpc
from tokenloom_router.api.grpc import messages as messages
from tokenloom_router.api.grpc.errors import Context, serving
from tokenloom_router.errors import SwitchedOffError
from tokenloom_router.runtime.adapters import Adapters
from tokenloom_router.runtime.gate import Gate
from tokenloom_router.runtime.lifecycle import Lifecycle
from tokenloom_router.runtime.service import Service


class Admin(pb_grpc.AdminServicer):
    def __init__(self, gate: Gate, lifecycle: Callable[[], Lifecycle]) -> None:
        self._gate = gate
        self._lifecycle = lifecycle

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.LoadAdapterResponse:
        async with serving(self._gate, context, "LoadAdapter", admin=True):
            service = self._gate.service
            adapter = await _adapters(service).load(request.name, request.source)
            return pb.LoadAdapterResponse(adapter=messages.adapter_info(service, adapter))

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        async with serving(self._gate, context, "UnloadAdapter", admin=True):
            _adapters(self._gate.service).unload(request.name)
            return pb.UnloadAdapterResponse()

    async def UnloadModel(self, request: pb.UnloadModelRequest, context: Context) -> pb.UnloadModelResponse:
        async with serving(self._gate, context, "UnloadModel", admin=True):
            await self._lifecycle().set_loaded(False)
            return pb.UnloadModelResponse()

    async def LoadModel(self, request: pb.LoadModelRequest, context: Context) -> pb.LoadModelResponse:
        async with serving(self._gate, context, "LoadModel", admin=True):
            await self._lifecycle().set_loaded(True)
            return pb.LoadModelResponse()

    async def UpdateModel(self, request: pb.UpdateModelRequest, context: Context) -> pb.UpdateModelResponse:
        async with serving(self._gate, context, "UpdateModel", admin=True):
            deployment = await self._lifecycle().update(request.source, request.revision)
            return pb.UpdateModelResponse(fingerprint=deployment.fingerprint, commit=deployment.commit)


def _adapters(service: Service) -> Adapters:
    if not service.deployment.runtime_adapters:
        raise SwitchedOffError("adapters can be loaded and unloaded only on a server started with --runtime-adapters")
    return service.adapters
