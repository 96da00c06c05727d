"""Installs every variant of the Helm chart on a real API server, and upgrades releases of the released chart.

It starts etcd and kube-apiserver on loopback. They, helm and kubectl must be on the PATH. The arguments are the files
that define LeaderWorkerSet, HTTPRoute, GRPCRoute, InferencePool, ServiceMonitor and PrometheusRule. There are no
nodes and no controllers, so the drill submits each workload's pods itself.
"""

import argparse
import contextlib
import copy
import json
import os
import secrets
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import trustme

from charts import CHART, EVERYTHING, RELEASED, SEVERAL, VARIANTS, helm, pod_templates, render
from servers import free_ports

RELEASED_COMMIT = "69d4dd9"
# Kind, what to replace in its JSON, with what, and a word of the refusal. These show that each kind is really checked.
FAULTS = [
    ("Pod", '"allowPrivilegeEscalation": false', '"allowPrivilegeEscalation": true', "PodSecurity"),
    ("LeaderWorkerSet", '"LeaderCreated"', '"LeaderMade"', "startupPolicy"),
    ("HTTPRoute", '"1h30m"', '"90 minutes"', "timeouts"),
    ("GRPCRoute", '"hostnames"', '"hostNames"', "hostNames"),
    ("InferencePool", '"FailClose"', '"FailClosed"', "failureMode"),
    ("ServiceMonitor", '"15s"', '"often"', "interval"),
    ("PrometheusRule", '"expr"', '"expression"', "expression"),
]


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        # Neither the user's own cluster nor Helm's settings for it may be used.
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
        self._namespaces = 0

    @contextlib.contextmanager
    def running(self):
        store, peer, port = free_ports(3)
        self._write_credentials(port)
        store, peer = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}"
        etcd = {
            "data-dir": "etcd",
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        }
        api = {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",  # It would refuse a loopback address.
            "secure-port": port,
            "tls-cert-file": "cert.pem",
            "tls-private-key-file": "key.pem",
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "drill",
            "service-account-key-file": "key.pem",
            "service-account-signing-key-file": "key.pem",
            "service-cluster-ip-range": "10.96.0.0/16",
        }
        with self._process("etcd", etcd), self._process("kube-apiserver", api) as server:
            deadline = time.monotonic() + 120
            while self.attempt("get", "--raw", "/readyz").returncode:
                assert server.poll() is None, (self.folder / "kube-apiserver.log").read_text()
                assert time.monotonic() < deadline, "the API server did not become ready"
                time.sleep(0.5)
            yield self

    def _write_credentials(self, port):
        authority, token = trustme.CA(), secrets.token_hex(16)
        identity = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(self.folder / "ca.pem")
        identity.cert_chain_pems[0].write_to_path(self.folder / "cert.pem")
        identity.private_key_pem.write_to_path(self.folder / "key.pem")
        (self.folder / "tokens.csv").write_text(f"{token},drill,1,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "drill", "cluster": cluster}],
            "users": [{"name": "drill", "user": {"token": token}}],
            "contexts": [{"name": "drill", "context": {"cluster": "drill", "user": "drill"}}],
            "current-context": "drill",
        }
        (self.folder / "kubeconfig").touch(0o600)
        (self.folder / "kubeconfig").write_text(json.dumps(config))

    @contextlib.contextmanager
    def _process(self, program, flags):
        words = [program, *(f"--{flag}={value}" for flag, value in flags.items())]
        with (
            (self.folder / f"{program}.log").open("w") as log,
            subprocess.Popen(words, cwd=self.folder, env=self.env, stdout=log, stderr=log) as process,
        ):
            try:
                yield process
            finally:
                process.kill()

    def attempt(self, *words, resources=None):
        if resources is not None:
            words += ("--filename", "-", "--validate=strict", "--warnings-as-errors")
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": resources})
        return subprocess.run(["kubectl", *words], input=text, env=self.env, capture_output=True, text=True)

    def kubectl(self, *words, resources=None):
        result = self.attempt(*words, resources=resources)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def helm(self, command, namespace, *flags, values, chart=CHART):
        result = helm(command, "llm", "--namespace", namespace, *flags, values=values, chart=chart, env=self.env)
        assert result.returncode == 0, result.stderr

    def namespace(self):
        """A new one, in which anything short of the `restricted` standard is refused or warned of."""
        self._namespaces += 1
        name = f"drill-{self._namespaces}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}}
        self.kubectl("create", resources=[namespace, account])
        return name

    def prepare(self, definitions):
        for path in definitions:
            self.kubectl("apply", "--server-side", "--filename", path)
        self.kubectl("wait", "--for=condition=Established", "--all", "customresourcedefinitions")
        self.kubectl("create", "priorityclass", EVERYTHING["priorityClassName"], "--value=1000")
        runtime = {"kind": "RuntimeClass", "metadata": {"name": EVERYTHING["runtimeClassName"]}, "handler": "nvidia"}
        self.kubectl("create", resources=[{"apiVersion": "node.k8s.io/v1"} | runtime])

    def generations(self, namespace):
        """Of each workload. A generation rises with any change that would replace pods."""
        found = self.kubectl("get", "deployments,leaderworkersets", "--namespace", namespace, "--output=json")
        return {one["metadata"]["name"]: one["metadata"]["generation"] for one in json.loads(found)["items"]}


def pods(resources):
    templates = copy.deepcopy(pod_templates(resources))
    for index, template in enumerate(templates):
        template["metadata"]["name"] = f"pod-{index}"
    return [{"apiVersion": "v1", "kind": "Pod"} | template for template in templates]


def install_variants(cluster):
    kinds = Counter()
    for name, values in VARIANTS.items():
        namespace, resources = cluster.namespace(), render(values)
        # Helm lets warnings and unknown fields pass, and kubectl does not.
        cluster.kubectl("create", "--namespace", namespace, "--dry-run=server", resources=resources)
        cluster.helm("install", namespace, values=values)
        cluster.kubectl("create", "--namespace", namespace, resources=pods(resources))
        kinds.update(resource["kind"] for resource in resources + pods(resources))
        print(f"Accepted: {name}", flush=True)
    print(f"{len(VARIANTS)} variants, with {kinds.total()} resources: {dict(sorted(kinds.items()))}")


def refuse_faults(cluster):
    namespace, resources = cluster.namespace(), render(VARIANTS["everything on hosts"])
    cluster.kubectl("create", "serviceaccount", EVERYTHING["serviceAccount"]["name"], "--namespace", namespace)
    for kind, right, wrong, complaint in FAULTS:
        resource = next(one for one in resources + pods(resources) if one["kind"] == kind)
        faulty = json.loads(json.dumps(resource).replace(right, wrong))
        result = cluster.attempt("create", "--namespace", namespace, "--dry-run=server", resources=[faulty])
        assert result.returncode, f"a faulty {kind} was accepted"
        assert complaint in result.stderr, result.stderr
    print(f"Refused: a fault in each of {len(FAULTS)} kinds")


def upgrade_released(cluster, released):
    def ordered(resources):
        return sorted(resources, key=lambda one: (one["kind"], one["metadata"]["name"]))

    for name, values in RELEASED.items():
        assert ordered(render(values)) == ordered(render(values, released)), f"{name} renders otherwise than it did"
        namespace = cluster.namespace()
        cluster.helm("install", namespace, values=values, chart=released)
        before = cluster.generations(namespace)
        cluster.helm("upgrade", namespace, "--reuse-values", values=values)
        assert cluster.generations(namespace) == before, f"an upgrade would replace the pods of {name}"
        print(f"Renders as released, and is upgraded with no change to its workload: {name}", flush=True)


def change_a_release(cluster, released):
    """An API server refuses some changes that it accepts as new resources, such as that of a selector."""
    namespace = cluster.namespace()
    cluster.helm("install", namespace, values={}, chart=released)
    before = cluster.generations(namespace)
    cluster.helm("upgrade", namespace, "--reuse-values", values={"models": {"embed": SEVERAL["models"]["embed"]}})
    assert cluster.generations(namespace) == before | {"llm-tokenloom-embed": 1}
    print("A second model joins a release, and the first one's workload does not change")
    for values in VARIANTS["a pool"], {"strategy": {"type": "Recreate"}, "service": {"type": "NodePort"}}, {}:
        cluster.helm("upgrade", namespace, values=values)
    print("A release gains and loses a pool, routes, node ports and the strategy Recreate")


def released_chart(folder):
    archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT, "."], cwd=CHART)
    folder.mkdir()
    subprocess.run(["tar", "--extract"], input=archive, cwd=folder, check=True)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("definitions", nargs="+", type=Path, help="files of CustomResourceDefinitions, or a folder")
    definitions = parser.parse_args().definitions
    with tempfile.TemporaryDirectory() as work, Cluster(Path(work)).running() as cluster:
        version = json.loads(cluster.kubectl("get", "--raw", "/version"))["gitVersion"]
        print(
            f"Kubernetes {version}, Helm {subprocess.check_output(['helm', 'version', '--short'], text=True)}", end=""
        )
        released = released_chart(Path(work, "released"))
        cluster.prepare(definitions)
        install_variants(cluster)
        refuse_faults(cluster)
        upgrade_released(cluster, released)
        change_a_release(cluster, released)


if __name__ == "__main__":
    main()
