"""`python -m tokenloom_server.probe KIND COUNT` describes the first devices of a kind. The launcher has no torch."""

import json
import subprocess
import sys

import torch


def describe(kind: str, most: int) -> dict[str, object]:
    module = torch.get_device_module(kind)
    count = module.device_count() if module.is_available() else 0
    try:
        triton = _compilers() if kind == "cuda" else ""
    except ImportError:
        triton = ""
    cards = [_card(kind, index) for index in range(min(count, most))]
    built = torch.backends.mps.is_built() if kind == "mps" else bool(getattr(torch.version, kind))
    return {"built": built, "count": count, "cards": cards, "torch": torch.__version__, "triton": triton}


def _compilers() -> str:
    """Triton's version and its assemblers', which an environment variable can replace."""
    import triton

    assemblers = triton.knobs.nvidia.ptxas, triton.knobs.nvidia.ptxas_blackwell
    builds = (subprocess.check_output([one.path, "--version"], text=True).split()[-1] for one in assemblers)
    return " ".join([triton.__version__, *builds])


def _card(kind: str, index: int) -> dict[str, object]:
    if kind == "mps":
        memory = torch.mps.recommended_max_memory()
        return {"name": "Apple GPU", "capability": 0, "free": memory, "total": memory}
    module = torch.get_device_module(kind)
    free, total = module.mem_get_info(index)
    major, minor = module.get_device_capability(index) if kind == "cuda" else (0, 0)
    return {"name": module.get_device_name(index), "capability": 10 * major + minor, "free": free, "total": total}


if __name__ == "__main__":
    print(json.dumps(describe(sys.argv[1], int(sys.argv[2]))))
