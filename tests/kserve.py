"""KServe's messages, with typed contents. The real client, in `clients/`, sends raw ones."""

import json
import struct

from tokenloom_router.api.kserve import inference_pb2 as pb
from tokenloom_router.api.kserve.inference_pb2_grpc import GRPCInferenceServiceStub as Stub

__all__ = ["Stub", "infer", "is_final", "pb", "texts"]

_KINDS = {bool: ("BOOL", "bool"), int: ("INT32", "int"), float: ("FP32", "fp32"), bytes: ("BYTES", "bytes")}


def infer(id="", **inputs):
    request = pb.ModelInferRequest(id=id)
    for name, value in inputs.items():
        value = json.dumps(value) if isinstance(value, dict) else value
        value = value.encode() if isinstance(value, str) else value
        datatype, field = _KINDS[type(value)]
        request.inputs.add(name=name, datatype=datatype, shape=[1], contents={f"{field}_contents": [value]})
    return request


def texts(response):
    raw, found = response.raw_output_contents[0], []
    while raw:
        end = 4 + struct.unpack_from("<I", raw)[0]
        found.append(raw[4:end].decode())
        raw = raw[end:]
    return found


def is_final(response):
    return response.parameters["triton_final_response"].bool_param
