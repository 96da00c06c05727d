"""`launcher generate`: streams a reply from a running server to standard output."""

from typing import Any

import grpc

from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1 import generation_pb2_grpc as pb_grpc
from tokenloom_common.errors import FatalError


def generate(address: str, **fields: Any) -> None:
    try:
        request = pb.GenerateRequest(**fields)
    except ValueError as error:
        raise FatalError(f"the request cannot be sent: {error}") from None
    answered = False
    with grpc.insecure_channel(address) as channel:
        try:
            for message in pb_grpc.TextGenerationStub(channel).GenerateStream(request):
                print(message.text, end="", flush=True)
                answered = True
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE and not answered:
                raise FatalError(f"no server is ready at {address} (see --address): {error.details()}") from None
            raise FatalError(f"{error.code().name}: {error.details()}") from None
    print()
