"""Where these tests run."""

import os
from pathlib import Path

import torch

from gpu.interpreter import shortcuts
from tokenloom_common.config import Limits
from tokenloom_server.backends.triton import checks
from tokenloom_server.backends.triton.backend import TritonBackend
from tokenloom_server.backends.triton.device import Cuda, Device

ON_GPU = os.environ.get("TRITON_INTERPRET") != "1"
if ON_GPU and not torch.cuda.is_available():
    raise SystemExit("torch sees no GPU. Without one, run make kernel-check, or give make gpu-check ARGS=--rehearse")
CHECKS = {name: getattr(checks, name) for name in ("check_kernels", "check_graphs", "check_sampler")}
if not ON_GPU:
    shortcuts.install()
    shortcuts.skip_checks()
    # The servers that the tests start inherit this.
    paths = str(Path(shortcuts.__file__).parent), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

# The interpreter's products are wrong in bfloat16.
DTYPES = [torch.float16, torch.float32, *[torch.bfloat16] * ON_GPU]
HALF = torch.bfloat16 if ON_GPU else torch.float16
# Several servers may be sharing a GPU.
FLAGS = "--backend", "triton", *(["--device", "cuda", "--cuda-memory-fraction", 0.2] if ON_GPU else ["--device", "cpu"])
SHARDS = min(torch.cuda.device_count(), 3) if ON_GPU else 3


def device():
    return Cuda(torch.device("cuda", 0)) if ON_GPU else Device(torch.device("cpu"))


def backend(dtype, adapters=False, groups=1):
    made = TritonBackend(device(), dtype, Limits(1199, 1200, 1200, 1200, 64, 1199, 1199), 1200, adapters, groups)
    made.make_pool(1)
    return made
