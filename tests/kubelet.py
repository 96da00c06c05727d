"""Runs a pod that the chart has rendered, with no cluster."""

import contextlib
import json
import re
import signal
import subprocess
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from servers import LAUNCHER, PATIENCE, eventually, free_port

POD_IP = "10.1.2.3"


def expanded(text, variables):
    """As the kubelet reads an argument or a variable."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: variables.get(match[1], match[0]) if match[1] else "$", text)


class Pod:
    """Does the kubelet's work for one pod, with folders for its volumes and free loopback ports for its own."""

    ADDRESSES = {
        "GRPC_PORT": "grpc_address",
        "PORT": "http_address",
        "TOKENLOOM_PROBE_PORT": "probe_address",
        "PROMETHEUS_PORT": "metrics_address",
    }

    def __init__(self, template, folder, secrets, injected=None):
        self.spec, self.folder, self.secrets, self.injected = template["spec"], folder, secrets, injected or {}
        (self.container,) = self.spec["containers"]
        for volume in self.spec["volumes"]:
            (folder / volume["name"]).mkdir(parents=True)
            if secret := volume.get("secret"):
                for item in secret["items"]:
                    (folder / volume["name"] / item["path"]).write_bytes(secrets[secret["secretName"]][item["key"]])

    def _start(self, container):
        assert "command" not in container, "the image's entrypoint runs"
        mounts = {mount["mountPath"]: str(self.folder / mount["name"]) for mount in container["volumeMounts"]}
        env = {"HOME": mounts["/tmp"], "HOSTNAME": "llm-0"} | self.injected
        for variable in container["env"]:
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                value = self.secrets[source["name"]][source["key"]].decode()
            elif field := variable.get("valueFrom", {}).get("fieldRef"):
                value = {"status.podIP": POD_IP}[field["fieldPath"]]
            else:
                value = expanded(variable["value"], env)
            if value.startswith("/"):
                mount = next((path for path in mounts if Path(value).is_relative_to(path)), None)
                # A path on no volume can be neither read nor made.
                value = value.replace(mount, mounts[mount], 1) if mount else f"/dev/null{value}"
            env[variable["name"]] = value
        self._ports = {int(env[variable]): address for variable, address in self.ADDRESSES.items()}
        env |= dict.fromkeys(self.ADDRESSES, "0")
        if endpoint := env.get("TOKENLOOM_KV_EVENTS_ENDPOINT"):
            host, _, port = endpoint.rpartition(":")
            self.events = {int(port): (free := free_port())}
            env["TOKENLOOM_KV_EVENTS_ENDPOINT"] = f"{host}:{free}"
        arguments = [expanded(argument, env).replace("=0.0.0.0", "=127.0.0.1") for argument in container["args"]]
        with (self.folder / "log").open("w") as log:
            return subprocess.Popen([LAUNCHER, *arguments], env=env, stderr=log)

    def initialize(self):
        for container in self.spec["initContainers"]:
            assert self._start(container).wait(PATIENCE) == 0, self.log()

    @contextlib.contextmanager
    def running(self):
        self.process = self._start(self.container)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGINT)  # Which, unlike SIGTERM, waits for no drain.
            status = self.process.wait(PATIENCE)
        assert status == 0, self.log()

    def log(self):
        return (self.folder / "log").read_text()

    def address(self, port):
        """Where a port of the container, given by number or by name, really is."""
        port = {one["name"]: one["containerPort"] for one in self.container["ports"]}.get(port, port)

        def logged():
            assert self.process.poll() is None, self.log()
            lines = map(json.loads, self.log().split("\n")[:-1])
            return next((line[self._ports[port]] for line in lines if "grpc_address" in line), None)

        return eventually(logged)

    def probe(self, kind):
        """With no TLS and no key."""
        probe = self.container[f"{kind}Probe"]["grpc"]
        with grpc.insecure_channel(self.address(probe["port"])) as channel:
            question = health_pb2.HealthCheckRequest(service=probe["service"])
            answer = health_pb2_grpc.HealthStub(channel).Check(question, timeout=PATIENCE, wait_for_ready=True)
        return answer.status == answer.SERVING
