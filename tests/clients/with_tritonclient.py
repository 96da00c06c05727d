import json
import queue
import sys

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

client, model = triton.InferenceServerClient(sys.argv[2]), sys.argv[3]
assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready(model, "1")) == (True, True, True)
assert not client.is_model_ready("other")
assert client.get_server_metadata().name == "tokenloom"
assert client.get_model_metadata(model).inputs[0].name == "text_input"


def tensors(**values):
    arrays = {name: np.array([value], object if isinstance(value, str) else None) for name, value in values.items()}
    return [
        triton.InferInput(name, [1], np_to_triton_dtype(one.dtype)).set_data_from_numpy(one)
        for name, one in arrays.items()
    ]


prompt = "The capital of France is"
asked = {"text_input": prompt, "sampling_parameters": json.dumps({"temperature": "0", "stop": ["."]})}
result = client.infer(model, tensors(return_finish_reason=True, return_num_input_tokens=True, **asked))
assert result.as_numpy("text_output").tolist() == [f"{prompt} Paris".encode()]
assert (result.as_numpy("finish_reason")[0], result.as_numpy("num_input_tokens")[0]) == (b"stop", 5)
with pytest.raises(InferenceServerException, match="not served here"):
    client.infer("other", tensors(**asked))

results = queue.Queue()
client.start_stream(lambda result, error: results.put(error or result))
client.async_stream_infer(model, tensors(stream=True, **asked), request_id="1", enable_empty_final_response=True)
client.stop_stream()
assert [one.as_numpy("text_output")[0] for one in results.queue] == [b" Paris", b""]
assert [one.get_response().parameters["triton_final_response"].bool_param for one in results.queue] == [False, True]
