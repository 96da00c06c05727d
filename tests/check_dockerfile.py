"""Runs the Dockerfile's steps with no container engine, and has the result serve a request.

    check_dockerfile.py BASE MODEL [NAME=VALUE ...]

BASE is a folder that stands in for the base image, such as debootstrap makes, with Python, its headers and venv. MODEL
is a model's folder. Each NAME=VALUE is a build argument. It needs root, for chroot.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

CHECKOUT = Path(__file__).resolve().parents[1]
# The mounts last only as long as the command's own namespace.
MOUNTS = 'mount --bind "$root" "$root"; mount -t proc proc "$root/proc"; mount -t tmpfs tmpfs "$root/dev/shm"'
READ_ONLY = 'mount -t tmpfs tmpfs "$root/tmp"; mount -o remount,bind,ro "$root"; test ! -w "$root/data"'


@dataclass
class Stage:
    root: Path
    env: dict[str, str] = field(default_factory=lambda: {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"})
    arguments: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=lambda: {"WORKDIR": "/", "USER": "0:0"})

    def path(self, name):
        return self.root / Path(self.settings["WORKDIR"], name).relative_to("/")

    def command(self, *words, mounts=MOUNTS):
        variables = [f"{name}={value}" for name, value in (self.arguments | self.env).items()]
        inside = ["env", "-i", "--chdir", self.settings["WORKDIR"], *variables, *words]
        script = f'root=$1; shift; {mounts}; exec chroot --userspec {self.settings["USER"]} "$root" "$@"'
        return ["unshare", "--mount", "sh", "-ec", script, "sh", self.root, *inside]


def copy(source, target):
    subprocess.run(["cp", "--archive", f"{source}/." if source.is_dir() else source, target], check=True)


def build(base, work, arguments):
    context = work / "context"
    context.mkdir()
    for name in re.findall(r"^!(.*)", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE):
        copy(CHECKOUT / name, context / name)

    text = (CHECKOUT / "Dockerfile").read_text().replace("\\\n", "")
    stages = {}
    for instruction, rest in re.findall(r"^([A-Z]+) (.*)", text[text.index("\nFROM ") :], re.MULTILINE):
        print(instruction, rest, flush=True)
        match instruction, rest.split():
            case "FROM", [*_, name]:
                stage = stages[name] = Stage(work / f"stage-{len(stages)}")
                copy(base, stage.root)
            case "ARG", [word]:
                name, _, default = word.partition("=")
                stage.arguments[name] = arguments.get(name, default)
            case "ENV", words:
                stage.env |= dict(Template(word).substitute(stage.env).split("=", 1) for word in words)
            case "RUN", _:
                subprocess.run(stage.command("sh", "-c", rest), check=True)
            case "COPY", [source, target]:
                copy(context / source, stage.path(target))
            case "COPY", [origin, source, target]:
                copy(stages[origin.removeprefix("--from=")].path(source), stage.path(target))
            case "WORKDIR" | "USER" | "EXPOSE" | "ENTRYPOINT" | "CMD", _:
                stage.settings[instruction] = rest
                stage.path(".").mkdir(exist_ok=True)
            case _:
                sys.exit("This script does not know that instruction")
    return stage


def serve(image, model):
    def launcher(*words):
        return image.command(*json.loads(image.settings["ENTRYPOINT"]), *words, mounts=f"{MOUNTS}; {READ_ONLY}")

    assert not image.settings["USER"].startswith("0")
    shutil.copytree(model, image.root / "model")
    subprocess.run(["chmod", "--recursive", "a+rX", image.root / "model"], check=True)
    flags = ["--model-id", "/model", "--num-shard", "2", "--hostname", "127.0.0.1", "--port", "0", "--grpc-port", "0"]
    with subprocess.Popen(launcher(*json.loads(image.settings["CMD"]), *flags), stderr=subprocess.PIPE) as server:
        try:
            for line in map(bytes.decode, server.stderr):
                print(line, end="", flush=True)
                if ready := re.search(r"Ready: gRPC on ([^,]+)", line):
                    break
            else:
                sys.exit("The server did not start")
            question = ["The capital of France is", "--max-new-tokens", "2", "--address", ready[1]]
            answer = subprocess.check_output(launcher("generate", *question), text=True)
            print(answer)
            assert "Paris" in answer
        finally:
            server.terminate()
            print(server.stderr.read().decode(), end="")
    assert server.returncode == 0


if __name__ == "__main__":
    base, model, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as work:
        serve(build(Path(base), Path(work), dict(argument.split("=", 1) for argument in arguments)), model)
