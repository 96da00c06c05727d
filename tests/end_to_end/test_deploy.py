"""The Helm chart: what it renders is valid, and its pods serve. `make check-deploy` runs this."""

import contextlib
import json
import re
import shutil
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import grpc
import httpx2
import kubernetes_validate
import pytest
import trustme
import yaml
import zmq
from grpc_health.v1 import health_pb2, health_pb2_grpc

from charts import (
    CHART,
    DIGEST,
    EVERYTHING,
    GATEWAY,
    HOSTS,
    MONITORED,
    NEWEST,
    OLDEST,
    PICKERS,
    POOLED,
    RELEASED,
    ROUTED,
    SECRETS,
    SEVERAL,
    VARIANTS,
    helm,
    pod_templates,
    render,
    specs,
)
from fake_hub import FakeHub
from servers import LAUNCHER, PATIENCE, eventually, refusal, request
from tokenloom.v1 import generation_pb2_grpc as pb_grpc

# These have no schema here, so each is listed with the fields that its spec may have. drills/cluster.py checks more.
CUSTOM_KINDS = {
    ("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet"): {
        "replicas",
        "startupPolicy",
        "rolloutStrategy",
        "leaderWorkerTemplate",
    },
    ("monitoring.coreos.com/v1", "ServiceMonitor"): {"selector", "endpoints"},
    ("monitoring.coreos.com/v1", "PrometheusRule"): {"groups"},
    ("gateway.networking.k8s.io/v1", "HTTPRoute"): {"parentRefs", "hostnames", "rules"},
    ("gateway.networking.k8s.io/v1", "GRPCRoute"): {"parentRefs", "hostnames", "rules"},
    ("inference.networking.k8s.io/v1", "InferencePool"): {"selector", "targetPorts", "endpointPickerRef"},
}
OTHER = {"model": {"id": "team/other"}}
POD_IP = "10.1.2.3"


def run(*command, input):
    return subprocess.run(command, input=input, capture_output=True, text=True, timeout=PATIENCE)


def named(resources, kind):
    return {resource["metadata"]["name"]: resource for resource in resources if resource["kind"] == kind}


def variables(container):
    return {one["name"]: one.get("valueFrom") or one["value"] for one in container["env"]}


def selects(labels, resource):
    return labels.items() <= resource["metadata"]["labels"].items()


def validate(resources, version=NEWEST):
    pods = [{"apiVersion": "v1", "kind": "Pod"} | template for template in pod_templates(resources)]
    for resource in resources + pods:
        if fields := CUSTOM_KINDS.get((resource["apiVersion"], resource["kind"])):
            assert set(resource["spec"]) <= fields
            resource = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": resource["metadata"]}
        # Unlike the command, which only warns, this raises for a kind that it does not know.
        kubernetes_validate.validate(resource, version, strict=True)


def expanded(text, variables):
    """As the kubelet reads an argument or a variable."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: variables.get(match[1], match[0]) if match[1] else "$", text)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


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


def behind_service(resources, pod, port):
    """The address to which the headless Service sends a port."""
    (service,) = [spec for spec in specs(resources, "Service") if spec.get("clusterIP") == "None"]
    return pod.address(next(one["targetPort"] for one in service["ports"] if one["name"] == port))


@pytest.fixture(scope="module")
def hub(tiny_folder):
    with FakeHub(tiny_folder) as hub:
        yield hub
        hub.shutdown()


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_chart_is_valid(variant):
    lint = helm("lint", "--strict", values=VARIANTS[variant])
    assert lint.returncode == 0, lint.stdout + lint.stderr
    resources = render(VARIANTS[variant])
    validate(resources, OLDEST if variant == "everything" else NEWEST)
    assert len({(one["kind"], one["metadata"]["name"]) for one in resources}) == len(resources)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("LeaderWorkerSet", "LeaderWorkersSet"), ("readinessProbe", "readynessProbe"), ("sizeLimit", "limit")],
)
def test_validation_sees_into_custom_kinds(right, wrong):
    group = [resource for resource in render(HOSTS) if resource["kind"] == "LeaderWorkerSet"]
    with pytest.raises((kubernetes_validate.SchemaNotFoundError, kubernetes_validate.ValidationError)) as caught:
        validate(json.loads(json.dumps(group).replace(right, wrong)))
    assert wrong in caught.value.message


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"replica": 2}, "replica"),
        ({"secrets": {"apiKey": "keys"}}, "apiKey"),
        ({"model": {"id": ""}}, "model"),
        ({"env": {"MAX_TOTAL_TOKENS": 1000000}}, "MAX_TOTAL_TOKENS"),
        ({"env": {"PORT": "80"}}, "the chart sets PORT"),
        ({"args": ["--port=80"]}, "the chart sets --port;"),
        ({"image": {"repository": "registry:5000/tokenloom:1.2"}}, "no tag or digest"),
        ({"secrets": {"hfToken": "hf_TheTokenItself"}}, "hfToken"),
        ({"hosts": 2}, "needs secrets.cluster"),
        ({"secrets": {"clientCa": "authority"}}, "needs secrets.tls"),
        ({"autoscaling": {"enabled": True, "minReplicas": 5}}, "is above"),
        ({"image": {}}, "image.repository is required"),
        ({"image": {"repository": "tokenloom", "digest": "0f0f"}}, "digest"),
        ({"image": {"repository": "tokenloom", "tag": f"1@{DIGEST}", "digest": DIGEST}}, "has a digest too"),
        ({"env": {"KEY": {"secretKeyRef": {"name": "key"}}}}, "valueFrom"),
        ({"extraPodSpec": {"volumes": []}}, "the chart sets volumes"),
        ({"strategy": {"rollingUpdate": {"maxSurge": "0%"}}}, "could never start"),
        (HOSTS | {"strategy": {"type": "Recreate"}}, "has no Recreate"),
        (HOSTS | {"shardsPerHost": "auto"}, "needs a number"),
        ({"fullnameOverride": "a" * 55}, "longer than 54"),
        ({"serviceAccount": {"annotations": {"role": "reader"}}}, "needs serviceAccount.create"),
        ({"service": {"httpNodePort": 30080}}, "needs service.type"),
        ({"httpRoute": {"enabled": True}}, "must name a Gateway"),
        ({"inferencePool": {"enabled": True}}, "pickerName must name"),
        (POOLED | {"secrets": {}}, "needs secrets.cacheEvents"),
        (POOLED | {"cacheEvents": {"enabled": True, "plainTokens": True}}, "would publish"),
        (POOLED | {"networkPolicy": {}}, "networkPolicy.pickers"),
        ({"models": {"other": {"replicas": 2}}}, "models.other: model.id is required"),
        ({"models": {"other": OTHER | {"replica": 2}}}, "replica"),
        ({"models": {"headless": OTHER}}, "choose another name"),
        ({"model": {"revision": "main"}, "models": {"other": OTHER}}, "model.revision needs model.id"),
        ({"models": {"other": OTHER}, "ingress": {"enabled": True}}, "both have ingress.paths /"),
        ({"models": {"other": OTHER}, "httpRoute": GATEWAY}, "both have httpRoute.matches"),
        (
            {"models": {"other": OTHER | {"httpRoute": {"matches": [{"path": {"value": "/"}}]}}}, "httpRoute": GATEWAY},
            "both have httpRoute.matches",
        ),
        ({"model": {"id": "s3://bucket/model", "revision": "main"}}, "model.id is a URL"),
        ({"models": {"other": OTHER}, "inferencePool": POOLED["inferencePool"]}, "both have inferencePool.pickerName"),
        (
            {
                "serviceAccount": {"create": True, "name": "shared"},
                "models": {"other": OTHER | {"serviceAccount": {"annotations": {"role": "reader"}}}},
            },
            "with other annotations",
        ),
    ],
)
def test_bad_values_are_refused(values, complaint):
    result = helm("template", "llm", values=values)
    assert result.returncode == 1
    assert complaint in result.stderr


def test_null_removes_a_model():
    assert render({"models": {"other": None}}) == render({})


def test_values_stay_text():
    text = "a: b\n- \"c\" 'd' \\n # {{ .Chart.Name }} $(HF_TOKEN) $$ $HOME é"
    values = {"model": {"id": text, "revision": "007"}, "args": [text, "true"], "env": {"NO": text}}
    values |= {"commonAnnotations": {"note": text}, "ingress": {"enabled": True, "paths": [f"/{text}"]}}
    resources = render(values | {"extraObjects": EVERYTHING["extraObjects"]})
    assert EVERYTHING["extraObjects"][0] in resources
    (ingress,) = named(resources, "Ingress").values()
    assert ingress["metadata"]["annotations"] == {"note": text}
    assert ingress["spec"]["rules"][0]["http"]["paths"][0]["path"] == f"/{text}"
    (container,) = pod_templates(resources)[0]["spec"]["containers"]
    known = {"HF_TOKEN": "secret"}
    env = {variable["name"]: expanded(variable["value"], known) for variable in container["env"]}
    assert (env["MODEL_ID"], env["REVISION"], env["NO"]) == (text, "007", text)
    assert [expanded(argument, known) for argument in container["args"][-2:]] == [text, "true"]


def test_the_parts_of_a_release_find_each_other():
    resources = render(VARIANTS["everything on hosts"])
    leader, worker = pod_templates(resources)
    services = [resource for resource in resources if resource["kind"] == "Service"]
    assert [[selects(one["spec"]["selector"], pod) for pod in (leader, worker)] for one in services] == [[1, 0]] * 2

    (scaler,), (monitor,) = specs(resources, "HorizontalPodAutoscaler"), specs(resources, "ServiceMonitor")
    (group,) = [resource for resource in resources if resource["kind"] == scaler["scaleTargetRef"]["kind"]]
    assert group["metadata"]["name"] == scaler["scaleTargetRef"]["name"]
    assert "replicas" not in group["spec"]
    # The controller makes a Service of this name, unless there is one.
    assert group["metadata"]["name"] not in [service["metadata"]["name"] for service in services]

    (scraped,) = [service for service in services if selects(monitor["selector"]["matchLabels"], service)]
    rules = specs(resources, "PrometheusRule")[0]["groups"][0]["rules"]
    assert all(f'service="{scraped["metadata"]["name"]}"' in rule["expr"] for rule in rules)
    assert leader["spec"]["terminationGracePeriodSeconds"] > sum(EVERYTHING["shutdown"].values())


def test_routes_lead_to_the_service_or_to_the_pool():
    def backends(resources, kind):
        return [backend for spec in specs(resources, kind) for rule in spec["rules"] for backend in rule["backendRefs"]]

    resources = render(ROUTED | {"service": {"httpPort": 80, "grpcPort": 81}})
    ports = {name: one["spec"]["ports"] for name, one in named(resources, "Service").items()}
    for kind, target in ("HTTPRoute", "http"), ("GRPCRoute", "grpc"):
        (backend,) = backends(resources, kind)
        assert [one["targetPort"] for one in ports[backend["name"]] if one["port"] == backend["port"]] == [target]
    # Its callers connect to the pods themselves.
    assert [one["port"] for one in ports["llm-tokenloom-headless"]] == [50051, 3000, 9000]
    (path,) = specs(resources, "Ingress")[0]["rules"][0]["http"]["paths"]
    assert path["backend"] == {"service": {"name": "llm-tokenloom", "port": {"name": "http"}}}
    assert specs(resources, "HTTPRoute")[0]["rules"][0]["timeouts"] == {"request": "0s"}

    protos = [path.read_text() for path in (CHART.parents[2] / "proto/tokenloom").rglob("*.proto")]
    public = {f"tokenloom.v1.{name}" for text in protos for name in re.findall(r"^service (\w+)", text, re.MULTILINE)}
    routed = {match["method"]["service"] for match in specs(resources, "GRPCRoute")[0]["rules"][0]["matches"]}
    assert public - routed == {"tokenloom.v1.Admin"}

    resources = render(VARIANTS["everything on hosts"])
    ((name, pool),) = named(resources, "InferencePool").items()
    group = pool["apiVersion"].removesuffix("/v1")
    assert backends(resources, "HTTPRoute") == [{"group": group, "kind": "InferencePool", "name": name}]
    leader, worker = pod_templates(resources)
    assert [selects(pool["spec"]["selector"]["matchLabels"], pod) for pod in (leader, worker)] == [True, False]
    assert not any("KV_EVENTS" in name for name in variables(worker["spec"]["containers"][0]))


def test_the_pod_takes_its_values():
    resources = render(EVERYTHING)
    (deployment,), (pod,) = specs(resources, "Deployment"), pod_templates(resources)
    spec = pod["spec"]
    (prepare, download), (server, proxy) = spec["initContainers"], spec["containers"]
    for container in download, server:
        assert container["image"] == f"team/tokenloom:1.0@{DIGEST}"
        assert container["envFrom"] == EVERYTHING["envFrom"]
        assert variables(container)["NODE"] == EVERYTHING["env"]["NODE"]["valueFrom"]
    security = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": False, "capabilities": {"drop": ["ALL"]}}
    assert [one["securityContext"] for one in (prepare, download, server, proxy)] == [security] * 4
    users = {field: spec["securityContext"].get(field) for field in ("runAsUser", "runAsGroup", "fsGroup")}
    assert users == {"runAsUser": 1000660000, "runAsGroup": 10001, "fsGroup": None}
    assert [spec["serviceAccountName"]] == list(named(resources, "ServiceAccount"))
    assert spec["automountServiceAccountToken"] is True
    assert [spec[f"{kind}Name"] for kind in ("priorityClass", "runtimeClass", "scheduler")] == [
        "serving",
        "nvidia",
        "gang",
    ]
    assert spec["topologySpreadConstraints"][0]["labelSelector"] == deployment["selector"]
    assert deployment["strategy"]["rollingUpdate"] == {"maxUnavailable": "50%", "maxSurge": 0}
    assert selects({"cost-center": "1", "app.kubernetes.io/name": "assistant"}, pod)

    resources = render(VARIANTS["no spare GPU"] | {"image": {"repository": "tokenloom", "digest": DIGEST}})
    assert named(resources, "Deployment")["chat"]["spec"]["strategy"] == {"type": "Recreate"}
    (server,) = pod_templates(resources)[0]["spec"]["containers"]
    assert server["image"] == f"tokenloom@{DIGEST}"
    assert "NUM_SHARD" not in variables(server)


def test_a_model_changes_the_shared_values_only_for_itself():
    secret, field = {"secretKeyRef": {"name": "a", "key": "b"}}, {"fieldRef": {"fieldPath": "spec.nodeName"}}
    shared = {
        "image": {"repository": "tokenloom", "digest": DIGEST},
        "model": {"id": "team/first", "revision": "1234567"},
        "env": {"KEPT": "1", "DROPPED": "1", "SOURCE": {"valueFrom": secret}},
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "serviceAccount": {"create": True, "name": "shared"},
    }
    own = OTHER | {
        "image": {"tag": "next"},
        "replicas": 0,
        "env": {"DROPPED": None, "SOURCE": {"valueFrom": field}},
        "resources": {"limits": {"cpu": 1, "nvidia.com/gpu": None}},
        "disruptionBudget": {"enabled": False},
    }
    resources = render(shared | {"models": {"a": own, "b": OTHER}})
    assert list(named(resources, "PodDisruptionBudget")) == ["llm-tokenloom", "llm-tokenloom-b"]
    assert list(named(resources, "ServiceAccount")) == ["shared"]
    assert all(resource in resources for resource in render(shared))

    def summary(name):
        spec = named(resources, "Deployment")[name]["spec"]
        (server,) = spec["template"]["spec"]["containers"]
        env = [variables(server).get(name) for name in ("MODEL_ID", "REVISION", "KEPT", "DROPPED", "SOURCE")]
        return spec["replicas"], server["image"], server["resources"]["limits"], env

    limits = {"cpu": 1, "memory": "8Gi"}
    assert summary("llm-tokenloom-a") == (0, "tokenloom:next", limits, ["team/other", None, "1", None, field])
    limits |= {"cpu": 4, "nvidia.com/gpu": 1}
    assert summary("llm-tokenloom-b") == (1, f"tokenloom@{DIGEST}", limits, ["team/other", None, "1", "1", secret])


def test_no_model_selects_the_pods_of_another():
    models = {
        key: own | {"inferencePool": {"enabled": True, "pickerName": key}} for key, own in SEVERAL["models"].items()
    }
    resources = render(SEVERAL | {"models": models})
    pods = pod_templates(resources)
    served = {}
    for resource in resources:
        spec = resource.get("spec", {})
        if resource["kind"] != "ServiceMonitor" and (selector := spec.get("selector", spec.get("podSelector"))):
            chosen = [pod for pod in pods if selects(selector.get("matchLabels", selector), pod)]
            (model,) = {variables(pod["spec"]["containers"][0])["MODEL_ID"] for pod in chosen}
            served.setdefault(re.sub("-(headless|callers)$", "", resource["metadata"]["name"]), set()).add(model)
    assert served == {
        "llm-tokenloom": {"team/model"},
        "llm-tokenloom-embed": {"team/embed"},
        "llm-tokenloom-large": {"team/large"},
    }
    for name, monitor in named(resources, "ServiceMonitor").items():
        services = named(resources, "Service").items()
        assert [key for key, one in services if selects(monitor["spec"]["selector"]["matchLabels"], one)] == [
            f"{name}-headless"
        ]


def test_an_upgrade_that_reuses_released_values_gets_the_new_defaults(tmp_path):
    """Helm then puts the installed chart's values.yaml in place of this one's."""
    chart = shutil.copytree(CHART, tmp_path / CHART.name)
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    old = {key: defaults[key] for key in RELEASED["every released value"]}
    del old["image"]["digest"], old["secrets"]["cacheEvents"], old["networkPolicy"]["pickers"]
    (chart / "values.yaml").write_text(yaml.safe_dump(old))
    for values in {}, POOLED:
        assert render(values, chart) == render(values)


def test_the_notes_warn_of_a_route_that_is_open_or_blocked():
    def warnings(values):
        result = helm("install", "llm", "--dry-run=client", values=values)
        assert "team/model is served at llm-" in result.stdout, result.stderr
        return re.findall(r"WARNING: .*(secrets\.\w+|networkPolicy\.\w+)", result.stdout)

    assert warnings(ROUTED) == ["secrets.apiKeys", "networkPolicy.clients"]
    assert warnings(EVERYTHING) == warnings({}) == []


def test_the_policy_opens_the_shards_ports_only_to_the_release():
    clients, scrapers = [{"podSelector": {"matchLabels": {"role": role}}} for role in ("client", "scraper")]

    def admitted(**values):
        """For each kind of pod, who reaches which ports."""
        resources = render(values)
        for pod in pod_templates(resources):
            policies = [
                one for one in specs(resources, "NetworkPolicy") if selects(one["podSelector"]["matchLabels"], pod)
            ]
            assert policies
            names = {one["containerPort"]: one["name"] for one in pod["spec"]["containers"][0].get("ports", [])}
            rules = [rule for policy in policies for rule in policy.get("ingress", [])]
            yield [(rule["from"], [names[one["port"]] for one in rule.get("ports", [])] or "all") for rule in rules]

    release = {"app.kubernetes.io/name": "tokenloom", "app.kubernetes.io/instance": "llm"}
    own = [([{"podSelector": {"matchLabels": release}}], "all")]
    public = [([clients], ["grpc", "http"]), ([scrapers], ["metrics"])]
    peers = {"clients": [clients], "scrapers": [scrapers]}
    assert list(admitted(networkPolicy=peers)) == [public]
    assert list(admitted(networkPolicy=peers, **HOSTS)) == [own + public, own]
    assert list(admitted(networkPolicy={"clients": [], "scrapers": []})) == [[]]
    pooled = POOLED | {"networkPolicy": peers | {"pickers": PICKERS}}
    assert list(admitted(**pooled)) == [[*public, (PICKERS, ["http", "metrics", "cache-events"])]]


def test_the_alerts_fire_for_a_sick_server_and_not_for_a_healthy_one(tmp_path):
    (spec,) = specs(render(MONITORED), "PrometheusRule")
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(spec))
    ours = 'namespace="default", service="llm-tokenloom-headless"'

    def case(sick):
        trouble = f"0+{int(sick)}x30"  # From 0, this much more each minute.
        series = {
            f"tokenloom_ready{{{ours}}}": f"{int(not sick)}+0x30",
            f"tokenloom_shard_restarts_total{{{ours}}}": trouble,
            f"vllm:num_preemptions_total{{{ours}}}": trouble,
            f'tokenloom_requests_total{{{ours}, outcome="ok"}}': "0+10x30",
            f'tokenloom_requests_total{{{ours}, outcome="error"}}': trouble,
            f'tokenloom_requests_total{{{ours}, outcome="overloaded"}}': trouble,
        }
        firing = {
            "expr": 'count(ALERTS{alertstate="firing"})',
            "eval_time": "30m",
            "exp_samples": [{"labels": "{}", "value": len(spec["groups"][0]["rules"])}] if sick else [],
        }
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}

    cases = {"rule_files": ["rules.yaml"], "tests": [case(sick=True), case(sick=False)]}
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump(cases))
    for command, file in ("check", "rules.yaml"), ("test", "cases.yaml"):
        result = run("promtool", command, "rules", tmp_path / file, input="")
        assert result.returncode == 0, result.stdout + result.stderr


def test_a_pod_with_every_secret_downloads_serves_is_scraped_and_drains(hub, tmp_path):
    # So long a delay that the server is still draining when the test looks.
    values = {"env": {"HF_ENDPOINT": hub.url}, "shutdown": {"drainDelaySeconds": 600}}
    resources = render(MONITORED | POOLED | values | {"secrets": SECRETS | POOLED["secrets"]})
    authority = trustme.CA()
    ours, theirs = authority.issue_cert("127.0.0.1"), authority.issue_cert("caller", common_name="search")
    secrets = {
        "hub": {"token": b"hf_token"},
        "callers": {"keys": b"search=the-key-of-search\n"},
        "admin": {"key": b"the-key-of-the-admin\n"},
        "certificate": {"tls.crt": ours.cert_chain_pems[0].bytes(), "tls.key": ours.private_key_pem.bytes()},
        "events": {"secret": b"sixteen letters, or more"},
        "authority": {"ca.crt": authority.cert_pem.bytes()},
    }
    pod = Pod(*pod_templates(resources), tmp_path, secrets)
    hub.requests.clear()
    pod.initialize()
    assert "model.safetensors" in hub.downloads()
    hub.requests.clear()

    with pod.running():
        assert pod.probe("startup")
        eventually(lambda: pod.probe("readiness"))
        assert pod.probe("liveness")
        assert hub.requests == []

        def generate(*identity, key="the-key-of-search"):
            credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *identity)
            with grpc.secure_channel(behind_service(resources, pod, "grpc"), credentials) as channel:
                return pb_grpc.TextGenerationStub(channel).Generate(
                    request([1, 2, 3], max_new_tokens=4),
                    timeout=PATIENCE,
                    metadata=[("authorization", f"Bearer {key}")],
                )

        identity = theirs.private_key_pem.bytes(), theirs.cert_chain_pems[0].bytes()
        assert generate(*identity).choices
        assert refusal(generate, *identity, key="another").code() == grpc.StatusCode.UNAUTHENTICATED
        assert refusal(generate).code() == grpc.StatusCode.UNAVAILABLE

        context = ssl.create_default_context()
        authority.configure_trust(context)
        theirs.configure_cert(context)
        with httpx2.Client(verify=context, trust_env=False, timeout=PATIENCE) as http:
            url = f"https://{behind_service(resources, pod, 'http')}/v1/completions"
            headers = {"authorization": "Bearer the-key-of-search"}
            assert http.post(url, headers=headers, json={"prompt": [1], "max_tokens": 4}).status_code == 200
            (endpoint,) = specs(resources, "ServiceMonitor")[0]["endpoints"]
            check_metrics(
                http.get(f"http://{behind_service(resources, pod, endpoint['port'])}/metrics").text, resources
            )
            check_pool(http, pod, resources)

        pod.process.terminate()
        eventually(lambda: not pod.probe("readiness"))
        assert pod.probe("liveness")
        assert generate(*identity).choices


def check_pool(http, pod, resources):
    """llm-d reads metrics from the pool's port with no key, and events from 5557 under the pod's address."""
    (target,) = specs(resources, "InferencePool")[0]["targetPorts"]
    metrics = http.get(f"https://{pod.address(target['number'])}/metrics").text
    read = {"num_requests_waiting", "num_requests_running", "kv_cache_usage_perc", "cache_config_info"}
    assert read <= set(re.findall(r"^vllm:(\w+)", metrics, re.MULTILINE))
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.rcvtimeo, subscriber.linger = int(PATIENCE * 1000), 0
        subscriber.subscribe("kv@")
        subscriber.connect(f"tcp://127.0.0.1:{pod.events[5557]}")
        assert subscriber.recv_multipart()[0].decode() == f"kv@{POD_IP}:{target['number']}@team/model"


def check_metrics(text, resources):
    """promtool parses them and objects only to names that dashboards dictate. The chart reads none that is missing."""
    result = run("promtool", "check", "metrics", input=text)
    dictated = r"vllm:\w+ metric names should not contain ':'"
    assert [line for line in result.stderr.splitlines() if not re.fullmatch(dictated, line)] == []
    assert result.returncode == 3  # For lint alone. A parsing error gives 1.

    readers = json.dumps(specs(resources, "PrometheusRule") + specs(resources, "HorizontalPodAutoscaler"))
    read = set(re.findall(r"(?:tokenloom_|tgi_|vllm:)\w+", readers))
    assert {"tgi_queue_size", "tokenloom_ready"} <= read <= set(re.findall(r"^[\w:]+", text, re.MULTILINE))
    assert 'tenant="search"' in text


def test_a_leader_and_its_worker_serve(hub, tmp_path):
    env = {"HF_ENDPOINT": hub.url, "MASTER_PORT": str(free_port())}
    resources = render(HOSTS | {"env": env, "shutdown": {"drainDelaySeconds": 0}})
    (group,) = specs(resources, "LeaderWorkerSet")
    injected = {"LWS_LEADER_ADDRESS": "127.0.0.1", "LWS_GROUP_SIZE": str(group["leaderWorkerTemplate"]["size"])}
    secrets = {"cluster": {"secret": b"sixteen letters, or more"}}
    leader, worker = [
        Pod(template, tmp_path / str(rank), secrets, injected | {"LWS_WORKER_INDEX": str(rank)})
        for rank, template in enumerate(pod_templates(resources))
    ]
    leader.initialize()
    with leader.running():
        worker.initialize()
        assert [leader.probe(kind) for kind in ("startup", "liveness", "readiness")] == [True, True, False]
        with worker.running():
            eventually(lambda: leader.probe("readiness"))
            with grpc.insecure_channel(behind_service(resources, leader, "grpc")) as channel:
                assert (
                    pb_grpc.TextGenerationStub(channel)
                    .Generate(request([1], max_new_tokens=4), timeout=PATIENCE)
                    .choices
                )
