"""Models and adapters from a bucket on loopback, through the real SDKs. No wait here takes any time."""

import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import botocore.exceptions
import botocore.session
import google.auth.exceptions
import pytest
import safetensors.torch
import torch
import urllib3
from huggingface_hub import constants, scan_cache_dir
from loguru import logger

import checkpoints
import peft_adapters
from embedded import Embedded
from fake_store import BUCKET, KEY_ID, SECRET, TOKEN, FakeStore, environment
from servers import ADMIN_KEY, LAUNCHER, PATIENCE, bits, eventually, refusal
from tokenloom_cli.hub.buckets import listing, sources, transfer
from tokenloom_cli.hub.buckets import store as policy
from tokenloom_cli.hub.snapshots import download_weights, resolve
from tokenloom_common.errors import FatalError

PREFIX, INDEX = "runs/lr=3e-4 é+1", "model.safetensors.index.json"
WEIGHTS = f"{PREFIX}/model.safetensors"
PART = 1000
FILES = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": bytes(range(251)) * 14}
both = pytest.mark.parametrize("url", [f"{scheme}://{BUCKET}/{PREFIX}" for scheme in ("s3", "gs")], ids=["s3", "gs"])
S3 = f"s3://{BUCKET}/{PREFIX}"
damage = sources._damage
shared_loader = functools.cache(botocore.session.create_loader)  # Each new one parses S3's description again.


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    look_up = socket.getaddrinfo

    def only_loopback(host, *rest, **options):
        assert host == "127.0.0.1"
        return look_up(host, *rest, **options)

    with FakeStore() as store:
        store.objects = {f"{PREFIX}/{name}": content for name, content in FILES.items()}
        for variable in environment(store.url).items():
            monkeypatch.setenv(*variable)
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setattr(botocore.session, "create_loader", shared_loader)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(transfer, "PART_BYTES", PART)
        monkeypatch.setattr(policy, "_FIRST_WAIT_SECONDS", 0)
        monkeypatch.setattr(sources, "_damage", lambda path: "")  # Most tests' files hold arbitrary bytes.
        yield store
        store.shutdown()


@pytest.fixture
def logged():
    messages = []
    sink = logger.add(lambda line: messages.append(line.record["message"]))
    yield messages
    logger.remove(sink)


def start(url):
    """As a new process would."""
    sources._resolved.clear()
    return resolve(url, None, update=False, show_progress=False).path


def update(url):
    return resolve(url, None, update=True, show_progress=False, stale_ok=False).path


def failure(call, *arguments):
    with pytest.raises(FatalError) as caught:
        call(*arguments)
    whole = "".join(traceback.format_exception(caught.value))
    assert not any(secret in whole for secret in (KEY_ID, SECRET, TOKEN))
    return str(caught.value)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def add(store, files):
    store.objects |= {f"{PREFIX}/{name}": content for name, content in files.items()}


def index_of(*names):
    return json.dumps({"weight_map": {f"tensor {at}": name for at, name in enumerate(names)}}).encode()


def test_a_model_its_draft_and_its_adapters_give_the_bits_of_their_folders(store, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "PART_BYTES", 300_000)
    lora = tmp_path / "lora"
    peft_adapters.make(checkpoints.random_model(), lora, peft_adapters.configs("llama")["lora"])
    store.upload(tiny_folder, "tiny")
    store.upload(lora, "lora")

    def replies(server, *names):
        found = [server.generate("Once upon", model=name, max_new_tokens=8, logprobs=True) for name in names]
        return [(bits(one), one.details.fingerprint) for one in found]

    with Embedded(tiny_folder, "--lora-adapters", f"a={lora}") as server:
        plain, adapted = replies(server, "", "a")
    flags = "--draft-model", "gs://models/tiny", "--lora-adapters", "a=gs://models/lora"
    with Embedded("s3://models/tiny", *flags, "--runtime-adapters", "--admin-key", ADMIN_KEY) as server:
        server.admin("LoadAdapter", name="b", source="s3://models/lora")
        assert replies(server, "", "a", "b") == [plain, adapted, adapted]
        assert server.info().draft_model == "gs://models/tiny"

        store.reads.clear()
        store.objects["lora/adapter_model.safetensors"] += b" " * 1000
        server._store._bytes.append(server.plan.size.spare_bytes)
        for source, said in {
            "s3://models/lora": "it needs 0 MB",
            "s3://models/tiny": "lacks 'adapter_config.json'",
            f"s3://{KEY_ID}:{SECRET}@models/lora": "with no credentials",
            f"{store.url}/models/lora": "http:// URLs cannot be read",
        }.items():
            details = refusal(server.admin, "LoadAdapter", name="c", source=source).details()
            assert said in details
            assert SECRET not in details + str(server.logs())
        assert store.reads == []


@both
def test_only_what_is_needed_is_fetched_and_only_once(store, url, tmp_path):
    needed = FILES | {
        INDEX: index_of("a.safetensors", "b.safetensors"),
        "a.safetensors": b"a" * (2 * PART),
        "b.safetensors": b"b",
        "merges.txt": b"",
        "modules.json": b"[]",
        "1_Pooling/config.json": b"{  }",
        "additional_chat_templates/rag.jinja": b"{{ documents }}",
    }
    others = ["", "optimizer.pt", "pytorch_model.bin", "own.py", "step-5/config.json", "1_Pooling/notes.txt"]
    add(store, needed | dict.fromkeys(others, b"x"))
    store.objects[f"{PREFIX}-other/vocab.txt"] = b"x"
    del needed["model.safetensors"]
    folder = start(url)
    assert contents(folder) == needed
    assert sum(end - first for _, first, end in store.reads) == sum(map(len, needed.values()))

    def state():
        return {path: path.lstat().st_mtime_ns for path in (tmp_path / "cache").rglob("*")}

    before, store.reads = state(), []
    add(store, {"optimizer.pt": b"changed"})
    assert start(f" {url[:2].upper()}{url[2:]}/\n") == update(url) == folder
    assert (store.reads, state()) == ([], before)  # So the cache may be read-only.


@both
def test_the_parts_of_one_object_are_fetched_in_parallel(store, url):
    all_at_once = threading.Barrier(4, timeout=PATIENCE)
    store.before_read = lambda key, _: key == WEIGHTS and all_at_once.wait()
    assert contents(start(url)) == FILES
    assert not all_at_once.broken


@both
def test_a_cut_connection_goes_on_from_its_last_byte(store, url):
    store.send_body = lambda key, start, body, write: write(body[:100])
    assert contents(start(url)) == FILES
    assert sorted(first for key, first, _ in store.reads if key == WEIGHTS) == list(range(0, 3514, 100))


def test_a_tls_error_inside_a_body_is_a_cut_connection(store, monkeypatch):
    read, errors = urllib3.HTTPResponse.read, [urllib3.exceptions.SSLError("bad record mac")]

    def fail_once(response, *arguments, **options):
        if response.status == 206 and errors:
            raise errors.pop()
        return read(response, *arguments, **options)

    monkeypatch.setattr(urllib3.HTTPResponse, "read", fail_once)
    assert (contents(start(S3)), errors) == (FILES, [])


@both
def test_a_busy_store_is_asked_again(store, url):
    answers = iter([(503, "SlowDown"), (500, "InternalError"), None, (429, "TooManyRequests")])
    store.refusal = lambda: next(answers, None)
    assert contents(start(url)) == FILES


@both
@pytest.mark.parametrize("changed", [False, True])
def test_a_failed_download_keeps_what_arrived_unless_the_object_changes(store, url, changed, tmp_path, monkeypatch):
    def has_the_other_parts():
        return any(path.read_bytes()[-4:-1] == b"\xff" * 3 for path in tmp_path.rglob("partial/*"))

    def end_at_3300(key, start, body, write):
        if start == 3300:
            eventually(has_the_other_parts)
        write(body[: 3300 - start])

    monkeypatch.setattr(transfer, "_SAVE_SECONDS", 0)
    whole, store.send_body = store.send_body, end_at_3300
    assert "the connection to" in failure(update, url)
    store.send_body, store.reads = whole, []
    if changed:
        store.objects[WEIGHTS] = store.objects[WEIGHTS][::-1]
    assert contents(update(url)) == store.under(PREFIX)
    starts = sorted(first for key, first, _ in store.reads if key == WEIGHTS)
    assert starts == ([0, 1000, 2000, 3000] if changed else [pytest.approx(3298, abs=2)])
    assert list(tmp_path.rglob("partial/*")) == []


def test_a_killed_download_resumes(store, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "PART_BYTES", part := 16 * 2**20)
    store.upload(tiny_folder, PREFIX)
    store.objects[WEIGHTS] = safetensors.torch.save({"large": torch.arange(part // 4, dtype=torch.int32)})
    release, whole = threading.Event(), store.send_body
    store.send_body = lambda key, start, body, write: release.wait(PATIENCE) if start else write(body)

    def has_the_first_part():
        large = [path for path in tmp_path.rglob("partial/*") if path.stat().st_size > part]
        return large and large[0].read_bytes().endswith(b"\xff\0")

    env = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE}
    with subprocess.Popen([LAUNCHER, "download-weights", S3], env=env) as process:
        try:
            eventually(lambda: (WEIGHTS, part, len(store.objects[WEIGHTS])) in store.reads)
            eventually(has_the_first_part)
        finally:
            process.kill()
            release.set()
    store.send_body, store.reads = whole, []
    download_weights(S3, None, show_progress=False)
    assert [first for key, first, _ in store.reads if key == WEIGHTS] == [part]
    assert contents(start(S3)) == store.under(PREFIX)


@both
def test_new_contents_get_a_new_folder_and_the_old_one_stays_whole(store, url):
    old = resolve(url, None, update=False, show_progress=False)
    store.objects[WEIGHTS], store.reads = store.objects[WEIGHTS][::-1], []
    assert resolve(url, None, update=False, show_progress=False) == old
    new = resolve(url, None, update=True, show_progress=False)
    assert {key for key, *_ in store.reads} == {WEIGHTS}
    assert (contents(old.path), contents(new.path)) == (FILES, store.under(PREFIX))
    assert new.commit != old.commit
    assert resolve(url, None, update=False, show_progress=False) == new
    add(store, FILES)
    assert start(url) == old.path


@pytest.mark.parametrize("changed", ["model.safetensors", "config.json"])
@pytest.mark.parametrize(("url", "heeds"), [(S3, True), (S3, False), ("gs" + S3[2:], True)])
def test_a_change_during_the_download_never_gives_a_mixture(store, url, heeds, changed, tmp_path):
    new, first_part_sent = {changed: FILES[changed].replace(b"{", b" {")}, threading.Event()
    store.heeds_conditions = heeds
    store.send_body = lambda key, start, body, write: (write(body), key == WEIGHTS and first_part_sent.set())
    store.before_read = lambda key, start: start and first_part_sent.wait(PATIENCE) and add(store, new)
    assert contents(start(url)) == FILES | new
    assert {path.read_bytes() for path in tmp_path.rglob("blobs/*")} <= {*FILES.values(), *new.values()}


def test_an_upload_that_never_ends_is_named(store):
    store.before_read = lambda key, _: add(store, {"tokenizer.json": os.urandom(8)})
    assert "tokenizer.json' was replaced or deleted during the download" in failure(start, S3)


def test_processes_that_share_a_cache_fetch_each_byte_once(store, logged):
    store.before_read = lambda *_: eventually(lambda: sum(line.startswith("Waiting for") for line in logged) >= 2)
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(update, [S3] * 3))
    assert contents(folder) == FILES
    assert set(Counter(store.reads).values()) == {1}


@both
def test_with_the_store_down_a_start_uses_the_cache_and_an_update_fails(store, url, logged):
    folder = start(url)
    store.shutdown()
    store.server_close()
    assert start(url) == resolve(url, None, update=True, show_progress=False).path == folder  # As download-weights.
    assert logged[-1].startswith(f"Using {url} as it is cached, which may be out of date: the connection to")
    assert failure(update, url).startswith(f"{url} cannot be downloaded: the connection to")
    (folder / "model.safetensors").resolve().unlink()
    assert "cannot be downloaded" in failure(start, url)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_damaged_upload_leaves_the_last_good_copy_in_use(store, name, logged, monkeypatch):
    monkeypatch.setattr(sources, "_damage", damage)
    add(store, {"model.safetensors": safetensors.torch.save({"weight": torch.ones(9)})})
    good = start(S3)
    add(store, {name: (good / name).read_bytes()[:-1]})
    assert f"its {name!r} is damaged in the bucket" in failure(update, S3)
    assert (start(S3), "is damaged in the bucket" in logged[-1]) == (good, True)
    store.shutdown()
    store.server_close()
    assert start(S3) == good


def test_during_an_upload_a_start_uses_the_last_whole_model(store, logged):
    folder = start(S3)
    add(store, {INDEX: index_of("a.safetensors", "b.safetensors"), "a.safetensors": b"a"})
    assert start(S3) == folder
    assert logged[-1].endswith("it lacks 'b.safetensors'")


def test_damage_to_the_cache_is_found_and_mended(store, tiny_folder, monkeypatch):
    monkeypatch.setattr(transfer, "PART_BYTES", 10**7)
    store.upload(tiny_folder, PREFIX)
    blob = (start(S3) / "model.safetensors").resolve()
    blob.write_bytes(blob.read_bytes()[:-4] + b"oops")
    assert f"does not match its hash); delete {blob}" in failure(download_weights, S3, None, False)
    blob.unlink()
    assert contents(start(S3)) == store.under(PREFIX)


def test_the_hubs_tools_can_delete_old_weights(store):
    old, alike = start(S3), start("gs" + S3[2:])
    add(store, {"model.safetensors": b"new"})
    new, cache = update(S3), scan_cache_dir(constants.HF_HUB_CACHE)
    unused = [one.commit_hash for repo in cache.repos for one in repo.revisions if not one.refs]
    assert (unused, cache.warnings) == ([old.name], [])
    assert alike.name != old.name
    cache.delete_revisions(old.name).execute()
    assert (old.exists(), contents(alike), contents(new)) == (False, FILES, store.under(PREFIX))
    add(store, FILES)
    assert contents(update(S3)) == FILES


@both
def test_a_gguf_model_is_named_by_a_file_or_by_a_folder_that_has_one(store, url):
    parts = {f"m-Q8_0-0000{at}-of-00002.gguf": bytes([at]) for at in (1, 2)}
    store.objects = {}
    add(store, parts | {"mmproj-F16.gguf": b"x"})
    for path in start(url), start(f"{url}/{max(parts)}"):
        assert (path.name, contents(path.parent)) == (min(parts), parts)
    add(store, {"m-F16.gguf": b"one", "m-F16.gguf.old.gguf": b"x"})
    assert contents(start(f"{url}/m-F16.gguf").parent) == {"m-F16.gguf": b"one"}
    assert "has several GGUF models; name one of m-F16.gguf, " in failure(update, url)
    assert failure(start, f"{url}/m-Q4_0.gguf").endswith("it lacks 'm-Q4_0.gguf'")


@pytest.mark.parametrize("name", ["..", ".", "", "a\0b", "n" * 300, "../../out"], ids=lambda name: repr(name[:9]))
def test_a_key_that_is_no_file_name_is_never_written(store, name):
    add(store, {name: b"x", f"additional_chat_templates/{name}/a.jinja": b"x"})
    assert contents(start(S3)) == FILES
    add(store, {INDEX: index_of(name)})
    assert ("files beside it" if "/" in name else "it lacks") in failure(update, S3)


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("s3://other/a", "404 NoSuchBucket; check the bucket's name"),
        ("gs://other/a", "404; check the bucket's name"),
        ("s3://models/rnus", "it lacks 'config.json', and nothing lies under it"),
        ("s3://models/runs", f"name one of its folders, such as {S3}/"),
        ("gs://models", "name one of its folders, such as gs://models/runs/"),
        ("s3://", "must have the form s3://BUCKET/PATH"),
        (f"s3://{KEY_ID}:{SECRET}@models/a", "with no credentials"),
        (f"s3://{KEY_ID}:a/{SECRET}@models/a", "with no credentials"),
        (f"s3://models/a?X-Amz-Security-Token={TOKEN}", "with no credentials"),
        (f"az://models/a?sig={TOKEN}", "az:// URLs cannot be read"),
        ("s3://models/a\nb", "must be printable"),
        ("s3://models/" + "a" * 1025, "at most 1,024 bytes"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_url_is_explained(url, said):
    assert said in failure(start, url)


@both
def test_a_refusal_names_the_permissions_and_no_secret(store, url):
    store.refusal = lambda: (403, "SignatureDoesNotMatch")
    assert "check the credentials, which need" in failure(start, url)


@pytest.mark.parametrize(
    ("url", "error", "said"),
    [
        (S3, botocore.exceptions.NoCredentialsError(), "set AWS_ACCESS_KEY_ID"),
        (S3, botocore.exceptions.CredentialRetrievalError(provider="a", error_msg=SECRET), "CredentialRetrievalError"),
        ("gs://models", google.auth.exceptions.DefaultCredentialsError(SECRET), "set GOOGLE_APPLICATION_CREDENTIALS"),
        ("gs://models", google.auth.exceptions.RefreshError(TOKEN), "were not accepted"),
    ],
)
def test_an_sdks_failure_to_get_credentials_is_explained(url, error, said, monkeypatch):
    """The errors are staged, because a real search for credentials could leave this machine."""
    for signing in "botocore.signers.RequestSigner.sign", "google.auth.credentials.AnonymousCredentials.before_request":
        monkeypatch.setattr(signing, mock.Mock(side_effect=error))
    assert said in failure(start, url)


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"])
def test_a_credential_with_a_line_break_is_not_quoted(variable, monkeypatch):
    monkeypatch.setenv(variable, f"{os.environ[variable]}\nmore")
    assert "look for a line break" in failure(start, S3)


@both
def test_a_store_that_sends_other_bytes_than_the_files_is_refused(store, url):
    store.heeds_ranges = False
    assert "asked for" in failure(start, url)
    store.heeds_ranges, store.gzipped = True, {WEIGHTS}
    assert "upload it without compression" in failure(start, url)


def test_what_cannot_work_is_refused_before_the_weights_are_fetched(store, monkeypatch):
    def unsupported(config):
        raise FatalError("no such family")

    def with_options(revision, check):
        resolve(S3, revision, update=False, show_progress=False, check_config=check)

    assert failure(with_options, None, unsupported) == "no such family"
    assert "--revision applies to Hub models" in failure(with_options, "v2", unsupported)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=3000))
    assert "MB free; delete old weights" in failure(start, S3)
    del store.objects[f"{PREFIX}/tokenizer.json"]
    assert "it lacks a tokenizer" in failure(start, S3)
    monkeypatch.setattr(listing, "_MOST_OBJECTS", 1)
    assert "over 1 objects" in failure(start, S3)
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    monkeypatch.delitem(sys.modules, "tokenloom_cli.hub.buckets.s3")
    assert "s3:// needs the extra `tokenloom-server[s3]`" in failure(start, S3)
    assert WEIGHTS not in [key for key, *_ in store.reads]
