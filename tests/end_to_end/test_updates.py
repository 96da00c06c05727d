"""Moving a running server to other weights."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc

import checkpoints
import peft_adapters
from embedded import Embedded
from fake_hub import REPO, FakeHub
from servers import ADMIN_KEY, Server, bits, eventually, refusal

FIELDS = {"max_new_tokens": 100, "ignore_eos": True, "temperature": 1, "seed": 1, "logprobs": True}
PROMPT = "a prompt that is long enough to leave a few blocks in the prefix cache, which must not outlive the weights"


def facts(server, model=""):
    reply = server.generate(PROMPT, model=model, **FIELDS)
    return bits(reply), reply.details.fingerprint


def facts_of(model, *flags, name=""):
    with Embedded(model, *flags) as server:
        return facts(server, name)


def test_open_streams_end_on_the_old_weights_new_calls_wait_and_a_failed_load_changes_nothing(tmp_path):
    (first, *adapters), _ = peft_adapters.serve("llama", tmp_path)
    checkpoints.edit_json(first / "config.json", max_position_embeddings=100_000)
    second, diverged = (
        checkpoints.trained(first, tmp_path / "second"),
        checkpoints.trained(first, tmp_path / "diverged", float("nan")),
    )
    narrow = checkpoints.save(checkpoints.random_model(num_hidden_layers=1), tmp_path / "narrow")
    reference = shutil.copytree(first, tmp_path / "reference")
    old, new = (facts_of(one, *adapters, name="lora") for one in (first, second))
    assert old[0] != new[0]
    flags = *adapters, "--admin-key", ADMIN_KEY, "--num-shard", 2, "--threads", 1, "--max-concurrent-requests", 8
    with Server(first, *flags) as server, ThreadPoolExecutor() as callers:
        assert refusal(server.admin, "UpdateModel", key="a guess").code() == grpc.StatusCode.UNAUTHENTICATED
        ranks, unchanged = server.ranks, server.admin("UpdateModel")
        assert (unchanged.fingerprint, server.ranks) == (server.info().fingerprint, ranks)
        shutil.rmtree(first)  # The old weights come back from memory.
        for source, problem in [
            (tmp_path / "absent", "no such folder"),
            ("s3://key:secret@bucket/model", "no credentials"),
            (narrow, "unload them first"),
            (diverged, "not finite"),
        ]:
            refused = refusal(server.admin, "UpdateModel", source=str(source))
            assert refused.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert problem in refused.details()
            assert facts(server, "lora") == old
        assert "secret" not in "".join(server.lines)

        generated = int(server.metrics()["vllm:generation_tokens_total"]) + 500  # Those of the other calls.
        unread = server.stream(PROMPT, **FIELDS | {"top_logprobs": 20, "n": 4})
        endless = server.stream(PROMPT, temperature=1, seed=1, max_new_tokens=90_000, ignore_eos=True)
        next(unread), (opening := next(endless))
        update = server.begin_update(source=str(second))
        waiting = callers.submit(facts, server, "lora")
        update.cancel()
        assert waiting.result() == old

        update = server.begin_update(source=str(second))
        over_grpc = callers.submit(facts, server, "lora")
        over_http = callers.submit(server.complete, model=str(first), prompt="a")
        server.ranks[1].kill()
        server.log("The shards are back")
        so_far = int(server.metrics()["vllm:generation_tokens_total"]) - generated
        texts = [one.text for one in (opening, *itertools.islice(endless, so_far))]
        assert not any(one.done() for one in (update, over_grpc, over_http))
        endless.cancel()
        fingerprint = update.result().fingerprint
        assert over_grpc.result() == new
        assert over_http.result().json()["system_fingerprint"] == fingerprint
        info = server.info()
        assert (info.model, info.source, info.fingerprint) == (str(first), str(second), fingerprint)

        eventually(lambda: len(server._alive("fork server")) == 1)
        server.fork_server.kill()
        assert facts(server, "lora") == new
    with Embedded(reference) as undisturbed:
        calm = undisturbed.stream(PROMPT, temperature=1, seed=1, max_new_tokens=len(texts), ignore_eos=True)
        assert [one.text for one in calm] == texts


def test_a_revision_replaces_weights_that_cannot_stay_in_memory_and_the_server_stays_ready(tiny_folder, tmp_path):
    second, hub = checkpoints.trained(tiny_folder, tmp_path / "second"), FakeHub(tiny_folder)
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
    with Server(REPO, "--admin-key", ADMIN_KEY, "--backend", "torch", env=env) as server:
        old = facts(server)
        hub.commit, hub.files["model.safetensors"] = "b" * 40, (second / "model.safetensors").read_bytes()
        update = server.begin_update()
        assert not update.done()  # A new process must import torch.
        while not update.done():
            assert server.probes("readiness") == (True, 200)
            assert server.generate("a", max_new_tokens=1).choices
        assert update.result().commit == server.info().commit == "b" * 40
        assert old != facts(server) == facts_of(second, "--backend", "torch")

        hub.shutdown()
        hub.server_close()
        assert "the old weights still serve" in refusal(server.admin, "UpdateModel").details()
        next((tmp_path / "cache").glob(f"*/snapshots/{hub.commit}/model.safetensors")).unlink()
        assert "could not go back" in refusal(server.admin, "UpdateModel", source=str(tiny_folder)).details()
