"""`python -m drills.wheels FOLDER [PYTHON_VERSION]` gathers what `make gpu-check` needs where there is no network."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

# A machine that is set up for PyTorch and transformers has these, in versions that suit each other.
PRESENT = {"aiohttp", "filelock", "grpcio", "huggingface-hub", "jinja2", "numpy", "pillow", "protobuf", "psutil"}
PRESENT |= {"pyyaml", "regex", "rich", "safetensors", "sentencepiece", "tokenizers", "torch", "transformers", "typer"}
# Generated code refuses a protobuf or a gRPC older than the one that made it, so these come in their oldest versions.
GENERATED = "googleapis-common-protos", "grpcio-", "opentelemetry-"
GLIBC = range(17, 32)


def wanted():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for text in project["dependencies"]:
        if canonicalize_name(name := Requirement(text).name) not in PRESENT:
            yield text.replace(">=", "==") if name.startswith(GENERATED) else text


def gather(folder, python="3.12"):
    platforms = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in GLIBC)]
    target = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={one}" for one in platforms)]
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*.whl"):
        old.unlink()
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", *target, "--dest", folder, *wanted()], check=True)
    for wheel in folder.glob("*.whl"):
        if parse_wheel_filename(wheel.name)[0] in PRESENT:
            wheel.unlink()
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{folder.resolve()} has {len(sizes)} wheels, {sum(sizes) / 1e6:.1f} MB in all")


def unpack(folder, target):
    """Those of the wheels that this interpreter lacks."""
    own = {canonicalize_name(one.name) for one in metadata.distributions()}
    if needed := [wheel for wheel in folder.glob("*.whl") if parse_wheel_filename(wheel.name)[0] not in own]:
        options = "-q", "--no-index", "--no-deps", "--no-compile", "--no-warn-conflicts", "--target", target
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *needed], check=True)


if __name__ == "__main__":
    gather(Path(sys.argv[1]), *sys.argv[2:])
