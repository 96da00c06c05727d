"""One call of ModelStreamInfer, which carries any number of requests at once."""

import asyncio
from collections.abc import AsyncIterator

from tokenloom_router.api.grpc.errors import Context, caller_of
from tokenloom_router.api.kserve import dialects, replies
from tokenloom_router.api.kserve import inference_pb2 as pb
from tokenloom_router.errors import RequestError
from tokenloom_router.runtime.gate import Gate


class InferenceStream:
    """A request that fails gets an error message, and the others go on."""

    def __init__(self, gate: Gate, context: Context) -> None:
        self._gate = gate
        self._context = context
        self._running: dict[asyncio.Task[None], str] = {}  # Each with its request's id.
        self._writing = asyncio.Lock()

    async def run(self, requests: AsyncIterator[pb.ModelInferRequest], most: int) -> None:
        """While `most` requests are open, the next is not read, so a caller that does not read is not served."""
        try:
            async for request in requests:
                try:
                    if dialects.is_stop(request):
                        await self._stop(request)
                        continue
                except RequestError as error:
                    self._gate.refuse(caller_of(self._context, "ModelStreamInfer"), error)
                    await self._write(replies.empty(request, final=True), str(error))
                    continue
                while len(self._running) >= most:
                    await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
                task = asyncio.create_task(self._answer(request))
                self._running[task] = request.id
                task.add_done_callback(self._running.pop)
            await asyncio.gather(*self._running)
        finally:
            for task in self._running:
                task.cancel()

    async def _answer(self, request: pb.ModelInferRequest) -> None:
        try:
            with self._gate.admit(caller := caller_of(self._context, "ModelStreamInfer", generates=True)):
                async with self._gate.hold_weights(caller):
                    await self._write(await replies.infer(self._gate.service, caller, request, self._write))
        except RequestError as error:
            await self._write(replies.empty(request, final=True), str(error))

    async def _stop(self, request: pb.ModelInferRequest) -> None:
        # Under the lock, since cancelling a task in the middle of a write would break the whole call.
        async with self._writing:
            for task, id in self._running.items():
                if id == request.id:
                    task.cancel()
        await self._write(replies.empty(request, final=True))

    async def _write(self, response: pb.ModelInferResponse, error: str = "") -> None:
        async with self._writing:
            await self._context.write(pb.ModelStreamInferResponse(error_message=error, infer_response=response))
