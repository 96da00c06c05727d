"""Variants of the Helm chart's values, and how to read what it renders."""

import json
import subprocess
from pathlib import Path

import yaml

from fake_hub import REPO

CHART = Path(__file__).parents[1] / "deploy/helm/tokenloom"
OLDEST, NEWEST = "1.27", "1.37"
REQUIRED = {"image": {"repository": "tokenloom"}, "model": {"id": REPO}}

SECRETS = {"hfToken": "hub", "apiKeys": "callers", "adminKey": "admin", "tls": "certificate", "clientCa": "authority"}
MONITORED = {"monitoring": {"enabled": True, "labels": {"release": "1"}}, "autoscaling": {"enabled": True}}
HOSTS = {"hosts": 2, "secrets": {"cluster": "cluster"}}
EVERY_RELEASED_VALUE = MONITORED | {
    "image": {"repository": "team/tokenloom", "tag": "1.0", "pullPolicy": "Always", "pullSecrets": ["1"]},
    "model": {"id": REPO, "revision": "1234567"},
    "replicas": 2,
    "hosts": 1,
    "shardsPerHost": 2,
    "args": ["--max-total-tokens", "64"],
    "env": {"HF_HUB_OFFLINE": "true", "EMPTY": "", "TEXT": "$(HOME): 'a'\n"},
    "resources": {"requests": {"cpu": "500m"}},
    "cache": {"claimName": "1"},
    "secrets": SECRETS | HOSTS["secrets"],
    "shutdown": {"drainDelaySeconds": 0, "gracePeriodSeconds": 600},
    "networkPolicy": {"clients": [{"namespaceSelector": {}}], "scrapers": []},
    "podLabels": {"team": "yes", "app.kubernetes.io/component": "mine"},
    "podAnnotations": {"note": "1"},
    "nodeSelector": {"pool": "1"},
    "tolerations": [{"operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
    "volumes": [{"name": "template", "configMap": {"name": "template"}}],
    "volumeMounts": [{"name": "template", "mountPath": "/template"}],
}
DIGEST = "sha256:" + "0f" * 32
# These hold only values that the released chart has.
RELEASED = {
    "defaults": {},
    "no policy": {"networkPolicy": {"enabled": False}, "replicas": 0},
    "hosts": HOSTS,
    "a GPU and a digest in the tag": {
        "image": {"repository": "registry:5000/tokenloom", "tag": f"0.1.0@{DIGEST}"},
        "resources": {"limits": {"cpu": None, "nvidia.com/gpu": 1}},
    },
    "every released value": EVERY_RELEASED_VALUE,
    "every released value on hosts": EVERY_RELEASED_VALUE | {"hosts": 3},
}

GATEWAY = {"enabled": True, "parentRefs": [{"name": "public"}]}
PICKERS = [{"podSelector": {"matchLabels": {"role": "picker"}}}]
# Each feature is on, with its defaults.
ROUTED = {
    "serviceAccount": {"create": True},
    "ingress": {"enabled": True},
    "httpRoute": GATEWAY | {"hostnames": ["http.example.com"]},
    "grpcRoute": GATEWAY | {"hostnames": ["grpc.example.com"]},
}
POOLED = ROUTED | {
    "inferencePool": {"enabled": True, "pickerName": "picker"},
    "cacheEvents": {"enabled": True},
    "secrets": {"cacheEvents": "events"},
    "networkPolicy": {"pickers": PICKERS},
}
_NOTED = {"labels": {"own": "1"}, "annotations": {"example.com/own": "true"}}
_FILTERS = [{"type": "RequestHeaderModifier", "requestHeaderModifier": {"remove": ["x-tenant-id"]}}]
EVERYTHING = EVERY_RELEASED_VALUE | {
    "image": {"repository": "team/tokenloom", "tag": "1.0", "digest": DIGEST},
    "nameOverride": "assistant",
    "commonLabels": {"cost-center": "1", "app.kubernetes.io/name": "mine"},
    "commonAnnotations": {"example.com/owner": "search"},
    "strategy": {"rollingUpdate": {"maxUnavailable": "50%", "maxSurge": 0}},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "env": {"NODE": {"valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}},
    "envFrom": [{"secretRef": {"name": "bucket"}}],
    "secrets": EVERY_RELEASED_VALUE["secrets"] | POOLED["secrets"],
    "serviceAccount": {"create": True, "name": "1", "automountToken": True, "annotations": _NOTED["annotations"]},
    "service": _NOTED
    | {
        "type": "LoadBalancer",
        "grpcPort": 8443,
        "httpPort": 443,
        "extraPorts": [{"name": "proxy", "port": 80, "targetPort": "proxy"}],
        "loadBalancerClass": "example.com/internal",
        "loadBalancerSourceRanges": ["10.0.0.0/8"],
        "externalTrafficPolicy": "Local",
        "internalTrafficPolicy": "Cluster",
        "sessionAffinity": "ClientIP",
        "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 600}},
        "ipFamilyPolicy": "SingleStack",
        "ipFamilies": ["IPv4"],
    },
    "ingress": _NOTED
    | {
        "enabled": True,
        "className": "haproxy",
        "hosts": ["a.example.com", "*.example.org"],
        "paths": ["/v1", "/generate"],
        "tls": [{"hosts": ["a.example.com"], "secretName": "public"}],
    },
    "httpRoute": ROUTED["httpRoute"]
    | _NOTED
    | {"matches": [{"path": {"value": "/v1"}}], "filters": _FILTERS, "timeout": "1h30m"},
    "grpcRoute": ROUTED["grpcRoute"]
    | _NOTED
    | {"matches": [{"method": {"service": "tokenloom.v1.TextGeneration"}}], "filters": _FILTERS},
    "inferencePool": POOLED["inferencePool"] | _NOTED | {"pickerPort": 9102, "failureMode": "FailClose"},
    "cacheEvents": {"enabled": True},
    "networkPolicy": EVERY_RELEASED_VALUE["networkPolicy"] | {"pickers": PICKERS},
    "podSecurityContext": {"runAsUser": 1000660000, "fsGroup": None},
    "securityContext": {"readOnlyRootFilesystem": False},
    "initContainers": [{"name": "prepare", "image": "tools"}],
    "sidecars": [{"name": "proxy", "image": "proxy", "ports": [{"name": "proxy", "containerPort": 8080}]}],
    "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}],
    "priorityClassName": "serving",
    "runtimeClassName": "nvidia",
    "extraPodSpec": {"schedulerName": "gang"},
    "extraObjects": [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "template"}, "data": {"chat": "{{ messages }}"}}
    ],
}
SEVERAL = MONITORED | {
    "serviceAccount": {"create": True},
    "secrets": HOSTS["secrets"],
    "models": {"large": {"model": {"id": "team/large"}, "hosts": 2}, "embed": {"model": {"id": "team/embed"}}},
}
EXAMPLES = {
    f"the example {path.stem}": {"model": {}} | yaml.safe_load(path.read_text())
    for path in sorted(CHART.parent.glob("examples/*.yaml"))
}
VARIANTS = RELEASED | EXAMPLES
VARIANTS |= {
    "routes": ROUTED,
    "a pool": POOLED,
    "no spare GPU": {
        "fullnameOverride": "chat",
        "strategy": {"type": "Recreate"},
        "shardsPerHost": "auto",
        "disruptionBudget": {"enabled": False},
        "service": {"type": "NodePort", "grpcNodePort": 30051, "httpNodePort": 30080},
        "httpRoute": GATEWAY | {"timeout": ""},
        "ingress": {"enabled": True, "port": "grpc"},
        "cacheEvents": {"enabled": True, "subscriber": "tcp://indexer:5557", "plainTokens": True},
    },
    "everything": EVERYTHING,
    "everything on hosts": EVERYTHING | {"hosts": 3},
    "several models": SEVERAL,
}


def helm(*command, values, chart=CHART, env=None):
    words, text = ["helm", *command, chart, "--values", "-"], json.dumps(REQUIRED | values)
    return subprocess.run(words, input=text, env=env, capture_output=True, text=True, timeout=300)


def promtool(*command, input=""):
    return subprocess.run(["promtool", *command], input=input, capture_output=True, text=True, timeout=300)


def render(values, chart=CHART):
    result = helm("template", "llm", "--namespace", "default", "--kube-version", OLDEST, values=values, chart=chart)
    assert result.returncode == 0, result.stderr
    return list(yaml.load_all(result.stdout, yaml.CSafeLoader))


def specs(resources, kind):
    return [resource["spec"] for resource in resources if resource["kind"] == kind]


def pod_templates(resources):
    """Each group's leader and worker, and then each Deployment's pod."""
    groups = [spec["leaderWorkerTemplate"] for spec in specs(resources, "LeaderWorkerSet")]
    templates = [group[role] for group in groups for role in ("leaderTemplate", "workerTemplate")]
    return templates + [spec["template"] for spec in specs(resources, "Deployment")]
