"""The Helm chart: what it renders is valid, and says what its values do."""

import json
import re
import shutil

import kubernetes_validate
import pytest
import yaml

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
    SEVERAL,
    VARIANTS,
    helm,
    pod_templates,
    promtool,
    render,
    specs,
)
from kubelet import expanded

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
        result = promtool(command, "rules", tmp_path / file)
        assert result.returncode == 0, result.stdout + result.stderr
