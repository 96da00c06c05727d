"""The pods that the Helm chart renders really serve."""

import json
import re
import ssl

import grpc
import httpx2
import pytest
import trustme
import zmq

from charts import (
    HOSTS,
    MONITORED,
    POOLED,
    SECRETS,
    pod_templates,
    promtool,
    render,
    specs,
)
from fake_hub import FakeHub
from kubelet import POD_IP, Pod
from servers import PATIENCE, eventually, free_port, refusal, request
from tokenloom.v1 import generation_pb2_grpc as pb_grpc


def behind_service(resources, pod, port):
    """The address to which the headless Service sends a port."""
    (service,) = [spec for spec in specs(resources, "Service") if spec.get("clusterIP") == "None"]
    return pod.address(next(one["targetPort"] for one in service["ports"] if one["name"] == port))


@pytest.fixture(scope="module")
def hub(tiny_folder):
    with FakeHub(tiny_folder) as hub:
        yield hub
        hub.shutdown()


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
    result = promtool("check", "metrics", input=text)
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
