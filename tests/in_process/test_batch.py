"""`launcher batch`, against real servers in this process and proxies that fail in front of them."""

import fcntl
import itertools
import json
import resource
import socket
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random
from types import SimpleNamespace

import pytest
import typer.main
from loguru import logger
from tokenloom_launcher import app

import batches
import checkpoints
from batches import CHAT, COMPLETIONS, EMBEDDINGS, lines, results, row, write
from embedded import Embedded
from servers import PATIENCE
from tokenloom_cli.batch import command, dispatcher, input_file, job, replica
from tokenloom_cli.batch.rows import parse
from tokenloom_cli.batch.work_queue import WorkQueue
from tokenloom_common import logs

BATCH = typer.main.get_command(app).commands["batch"]
ROWS = list(batches.sampled_rows(12))


@pytest.fixture(autouse=True)
def quick_and_in_process(monkeypatch):
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    monkeypatch.setattr(dispatcher, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(dispatcher, "_RAMP_SECONDS", 0.01)
    for variable in "JOB_COMPLETION_INDEX", "MODEL_ID", "TOKENLOOM_URL", "TOKENLOOM_API_KEY":
        monkeypatch.delenv(variable, raising=False)


def run(*arguments, status=0):
    """Returns the log."""
    messages = []
    sink = logger.add(messages.append, format="{message}", filter=lambda line: "router" not in line["name"])
    try:
        found = BATCH.main(list(map(str, arguments)), standalone_mode=False)
    finally:
        logger.remove(sink)
    assert (found or 0) == status, messages
    return "".join(messages)


@pytest.fixture
def files(tmp_path):
    return write(tmp_path / "in.jsonl", ROWS), tmp_path / "out.jsonl"


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    """The output for ROWS."""
    folder = tmp_path_factory.mktemp("batch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "configure", lambda *_: None)
        run(write(folder / "in.jsonl", ROWS), folder / "out.jsonl", "--url", tiny.url, "--parts", 1)
    return folder / "out.jsonl"


@pytest.fixture
def nobody():
    """An address that is ours, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@contextmanager
def proxy(server, fault=lambda number, body: None, edit=lambda reply: reply):
    """`fault` may give a status for a row, "cut" to hang up, or "freeze" to answer nothing from then on."""
    seen, numbers, frozen, ended = [], itertools.count(), threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(None, lambda: server.http.get(self.path))

        def do_POST(self):
            seen.append(body := json.loads(self.rfile.read(int(self.headers["content-length"]))))
            headers = {"x-request-id": self.headers["x-request-id"]}
            self.answer(fault(next(numbers), body), lambda: server.http.post(self.path, json=body, headers=headers))

        def answer(self, action, forward):
            if action == "freeze" or frozen.is_set():
                frozen.set()
                ended.wait(PATIENCE)
            elif action != "cut":
                response = None if action else forward()
                self.send_response(action or response.status_code)
                self.end_headers()
                self.wfile.write(b"<html>" if action else edit(response.content))

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):
            pass  # The batch has hung up.

    with Server(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{listener.server_port}", seen=seen)
        finally:
            ended.set()
            listener.shutdown()


def other_fingerprint(reply):
    return reply.replace(b'"system_fingerprint": "', b'"system_fingerprint": "other')


def test_each_reply_is_the_servers_own_for_the_seed_that_it_reports(tiny, unbroken):
    found = results(unbroken)
    assert len(found) == len(ROWS)
    for given in ROWS:
        line = found[given["custom_id"]]
        assert (list(line), line["error"]) == (["id", "custom_id", "response", "error"], None)
        assert (list(line["response"]), line["response"]["status_code"]) == (["status_code", "request_id", "body"], 200)
        choices = line["response"]["body"]["choices"]
        direct = tiny.http.post(given["url"], json=given["body"] | {"seed": choices[0]["seed"]})
        assert direct.json()["choices"] == choices


def test_embeddings(minilm, tmp_path):
    rows = [row("one", EMBEDDINGS, input="A cat"), row(2, "/embeddings", input=["a", "b"], encoding_format="base64")]
    run(write(tmp_path / "in", rows), tmp_path / "out", "--url", minilm.url + "/v1")
    found = {name: line["response"]["body"] for name, line in results(tmp_path / "out").items()}
    assert found == {one["custom_id"]: minilm.http.post(EMBEDDINGS, json=one["body"]).json() for one in rows}


def test_rows_get_their_own_seeds_and_a_low_priority_unless_they_say_otherwise(tiny, tmp_path):
    rows = [row("a", prompt="a", stream=True), row("b", prompt="a"), row("c", prompt="a", seed=0, priority=0)]
    sent = []
    for seed in 0, 1:
        with proxy(tiny) as front:
            run(write(tmp_path / "in", rows), tmp_path / f"{seed}", "--url", front.url, "--seed", seed)
        sent += [(body["seed"], body["priority"]) for body in front.seen]
    assert (sent.count((0, 0)), len(set(sent))) == (2, 5)
    assert Counter(priority for _, priority in sent) == {0: 2, 1000: 4}


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n \n" + text.replace("\n", "\n\t\n\n").rstrip(),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n\ufeff"),
        lambda text: "".join(json.dumps(one, sort_keys=True, separators=",:") + "\n" for one in reversed(ROWS)),
    ],
    ids=["bom and crlf", "blank lines", "cr", "joined files", "spelt and ordered otherwise"],
)
def test_however_the_file_is_saved_the_results_are_the_same(tiny, files, unbroken, saved):
    files[0].write_bytes(saved(files[0].read_text()).encode())
    run(*files, "--url", tiny.url)
    assert results(files[1]) == results(unbroken)


def test_a_bad_row_gets_an_error_of_its_own_and_no_prompt_reaches_the_log(tiny, tmp_path, unbroken, monkeypatch):
    monkeypatch.setattr(input_file, "_LONGEST_LINE", 5000)
    good = row("x", prompt="secret")
    bad = {
        '{"custom_id": "secret': (None, "invalid_json_line", "line 2 is not valid JSON"),
        "[" * 4000: (None, "invalid_json_line", "nested too deeply"),
        json.dumps(row("long", prompt="secret" * 2000)): (None, "invalid_request", "longer than 5,000 bytes"),
        '["secret"]': (None, "invalid_request", "line 5 must be an object"),
        json.dumps(good | {"custom_id": None}): (None, "invalid_request", "needs a custom_id"),
        json.dumps(good | {"custom_id": "row-0"}): (None, "duplicate_custom_id", '"row-0" of line 1'),
        json.dumps(good | {"custom_id": "a", "url": "/v1/../metrics"}): ("a", "invalid_url", COMPLETIONS),
        json.dumps(good | {"custom_id": "b", "method": "GET"}): ("b", "invalid_request", "POST"),
        json.dumps(good | {"custom_id": "c", "max_tokens": 3}): ("c", "invalid_request", "'max_tokens'"),
        json.dumps(good | {"custom_id": "\ud800", "body": "secret"}): ("\ud800", "invalid_request", "needs a body"),
    }
    refused = [row("e", prompt="secret", top_p=7), row("f", prompt="a", model="gpt"), row("g", prompt="\ud800")]
    log = run(write(tmp_path / "in", [ROWS[0], *bad, *refused, ROWS[1]]), out := tmp_path / "out", "--url", tiny.url)
    assert ("13 of 15 rows failed" in log, "secret" in log) == (True, False)
    for line, (custom_id, code, message) in zip(lines(out)[2:12], bad.values(), strict=True):
        assert (line["custom_id"], line["response"], line["error"]["code"]) == (custom_id, None, code)
        assert message in line["error"]["message"]
    found = [(one["response"]["status_code"], one["response"]["body"]["error"]["param"]) for one in lines(out)[12:]]
    assert found == [(400, "top_p"), (404, None), (400, "prompt")]
    assert all(results(out)[name] == results(unbroken)[name] for name in ("row-0", "row-1"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "holds no rows"),
        (json.dumps(ROWS[0]).encode("utf-16"), "is not UTF-8 text"),
        (json.dumps(ROWS, indent=1).encode(), "can be sent: line 1 is not valid JSON"),
        (b'{"prompt": "a"}', "can be sent: line 1 needs a custom_id"),
    ],
    ids=["empty", "utf-16", "an array", "prompts"],
)
def test_a_file_of_another_kind_is_refused_before_a_model_loads(files, content, message):
    files[0].write_bytes(content)
    assert message in run(*files, "--model", "/no/such/model", status=1)
    assert not files[1].exists()


def test_wherever_a_kill_cuts_the_output_the_next_run_sends_only_the_rest(tiny, files, unbroken):
    whole = unbroken.read_bytes()
    end = whole.index(b"\n", len(whole) * 3 // 4)
    for kept in whole[:5], whole[: end - 1], whole[:end], whole[: end + 1], whole[: end + 30] + bytes(99), whole:
        files[1].write_bytes(kept)
        with proxy(tiny) as front:
            run(*files, "--url", front.url)
        assert results(files[1]) == results(unbroken)
        assert len(front.seen) == len(ROWS) - kept.count(b'"error": null}')


def test_the_order_of_a_schemas_properties_is_part_of_a_row():
    schemas = ({"properties": dict.fromkeys(names, True)} for names in ("ab", "ba"))
    formats = ({"type": "json_schema", "json_schema": {"schema": schema}} for schema in schemas)
    first, second = (parse(json.dumps(row("a", prompt="a", response_format=one)).encode(), 0) for one in formats)
    assert first.id != second.id


def test_a_later_run_tries_failed_mended_and_new_rows(tiny, files, unbroken):
    source, out = files
    run(write(source, [row("row-0", prompt="a", top_p=7), "{", *ROWS[2:10]]), out, "--url", tiny.url)
    first = results(out)
    run(*files, "--url", tiny.url)
    assert results(out) == first
    sorted_out = write(out.with_name("sorted"), reversed(lines(out)))  # The errors now come before replies.
    sorted_out.chmod(0o600)
    for one in out, sorted_out:
        with proxy(tiny) as front:
            run(write(source, ROWS), one, "--url", front.url)
        assert (results(one), len(front.seen)) == (results(unbroken), len(ROWS) - 8)
    assert sorted_out.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("rows", "more", "flags", "message"),
    [
        (ROWS[1:], b"", [], 'the row "row-0" is not in'),
        ([row("row-0", prompt="changed"), *ROWS[1:]], b"", [], 'the row "row-0" is not in'),
        (ROWS, b"", ["--seed", 1], "--seed has changed"),
        (ROWS, b"", ["--part", 0, "--parts", 2], "is not in part 0"),
        (ROWS, None, [], "is there twice"),
        (ROWS, b"my notes", [], "line 13: launcher batch did not write this"),
        (ROWS, b'{"id": "batch_req_1", "custom_id": "a", "response": null}\n', [], "did not write this"),
    ],
)
def test_an_output_that_does_not_fit_the_input_is_left_as_it_is(tiny, files, unbroken, rows, more, flags, message):
    files[1].write_bytes(before := unbroken.read_bytes() + (unbroken.read_bytes() if more is None else more))
    assert message in run(write(files[0], rows), files[1], "--url", tiny.url, *flags, status=1)
    assert files[1].read_bytes() == before


def test_two_runs_cannot_share_an_output(tiny, files):
    with files[1].open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert "another batch is writing" in run(*files, "--url", tiny.url, status=1)
    assert "must be different files" in run(files[0], files[0], "--url", tiny.url, status=1)


def test_files_that_change_during_the_run_stop_it(tiny, files):
    with proxy(tiny, lambda *_: write(files[0], ROWS[1:]) and None) as front:
        assert "has changed during the run" in run(*files, "--url", front.url, "--concurrency", 1, status=1)
    with proxy(tiny, lambda *_: files[1].unlink(missing_ok=True)) as front:
        assert "deleted during the run" in run(write(files[0], ROWS), files[1], "--url", front.url, status=1)


def test_a_write_that_fails_loses_nothing(tiny, files, unbroken):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = unbroken.stat().st_size // 2
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        log = run(*files, "--url", tiny.url, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (f"cannot write {files[1]}: File too large" in log, files[1].stat().st_size) == (True, size)
    run(*files, "--url", tiny.url)
    assert results(files[1]) == results(unbroken)


def test_the_date_in_a_chat_template_stays_that_of_the_first_run(tiny_folder, tmp_path, monkeypatch):
    (template := tmp_path / "template").write_text("{{ strftime_now('%Y') }}" + checkpoints.CHAT_TEMPLATE)
    dated = row("own", CHAT, **ROWS[1]["body"], template_time=5)
    with Embedded(tiny_folder, "--chat-template", template) as server:
        for now, rows in (10**8, [ROWS[1]]), (10**9, [ROWS[1], dated]), (2 * 10**9, [ROWS[1], dated, ROWS[3]]):
            monkeypatch.setattr(job, "time", SimpleNamespace(time=lambda now=now: now))
            run(write(tmp_path / "in", rows), tmp_path / "out", "--url", server.url)
    assert [line["response"]["body"]["template_time"] for line in lines(tmp_path / "out")] == [10**8, 5, 10**8]


def test_the_parts_of_an_indexed_job_make_the_whole(tiny, files, unbroken, monkeypatch):
    outs = [files[1].with_name(f"out-{part}") for part in range(5)]
    for part, out in enumerate(outs):
        monkeypatch.setenv("JOB_COMPLETION_INDEX", str(part))
        run(files[0], out, "--url", tiny.url, "--parts", 5)
    assert sorted(map(batches.count_lines, outs)) == [2, 2, 2, 3, 3]
    files[1].write_bytes(b"".join(out.read_bytes() for out in outs))
    assert results(files[1]) == results(unbroken)


def test_rows_are_ordered_so_that_a_small_cache_serves_their_prefixes(tiny_folder, tmp_path):
    random, letters = Random(0), "abcdefghijklmnopqrstuvwxyz"
    shared, *documents = ("".join(random.choices(letters, k=192)) for _ in range(7))
    rows = [row(at, prompt=f"{shared}{documents[at % 6]} {at}?", max_tokens=1) for at in range(24)]
    with Embedded(tiny_folder, "--max-batch-total-tokens", 640) as server:
        run(write(tmp_path / "in", rows), tmp_path / "out", "--url", server.url, "--concurrency", 1)
    hits = [
        one["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] for one in lines(tmp_path / "out")
    ]
    assert sum(hit >= 2 * 192 - 16 for hit in hits) == 24 - 6


def test_replicas_take_long_stretches_and_between_them_every_row_once():
    queue, random, taken = WorkQueue(range(1000), 4), Random(0), {0: [], 1: [], 2: []}  # The fourth is dead.
    while (position := queue.take(number := random.choice([0, 0, 0, 1, 2]), trusted=True)) is not None:
        taken[number].append(position)
    assert sorted(itertools.chain(*taken.values())) == list(range(1000))
    assert sum(b != a + 1 for one in taken.values() for a, b in itertools.pairwise(one)) < 25


@pytest.mark.parametrize("action", ["cut", "freeze", 429, 500, 502, 503, 200])
def test_a_replica_that_fails_changes_no_reply(tiny, files, unbroken, nobody, action, monkeypatch):
    if action == "freeze":
        monkeypatch.setattr(dispatcher, "_WATCH_SECONDS", 0.05)
        monkeypatch.setattr(replica, "_PROBE_SECONDS", 0.3)
    struck = threading.Event()
    with (
        proxy(tiny, lambda number, _: (struck.set() or action) if number else None) as failing,
        proxy(tiny, lambda *_: struck.wait(PATIENCE) and None) as sound,
    ):
        run(*files, "--url", f"{nobody},{failing.url}", "--url", sound.url, "--concurrency", 2)
    assert struck.is_set()
    assert results(files[1]) == results(unbroken)


def test_a_server_that_comes_back_is_used_again(tiny, files, unbroken):
    with proxy(tiny, lambda number, _: "cut" if 2 <= number < 6 else None) as front:
        assert "will be tried again" in run(*files, "--url", front.url, "--concurrency", 2)
    assert results(files[1]) == results(unbroken)


def test_a_full_queue_only_slows_the_batch_and_the_key_is_sent(tiny_folder, files, unbroken, monkeypatch):
    rows = [*ROWS, row("wide", prompt="a", n=2)]
    with Embedded(tiny_folder, "--max-concurrent-requests", 2, "--api-key", "k") as server:
        assert "HTTP 401; check --api-key" in run(*files, "--url", server.url, status=1)
        monkeypatch.setenv("TOKENLOOM_API_KEY", "k")
        run(write(files[0], rows), files[1], "--url", server.url, "--concurrency", 13)
        assert any(line.get("status") == "429" for line in server.logs("Request"))
    found = results(files[1])
    assert len(found.pop("wide")["response"]["body"]["choices"]) == 2
    assert [one["response"]["body"]["choices"] for _, one in sorted(found.items())] == [
        one["response"]["body"]["choices"] for _, one in sorted(results(unbroken).items())
    ]


def test_a_row_that_no_server_answers_fails_alone_and_the_status_asks_for_another_run(tiny, files, unbroken):
    with proxy(tiny, lambda _, body: 504 if body.get("prompt", "").endswith(" 4") else None) as front:
        assert "run the command again" in run(*files, "--url", front.url, status=1)
    assert [(one["custom_id"], one["error"]["code"]) for one in lines(files[1])[11:]] == [("row-4", "server_error")]
    run(*files, "--url", tiny.url)
    assert results(files[1]) == results(unbroken)


def test_without_a_usable_server_the_batch_says_why(tiny, files, nobody):
    assert f"no server can go on with the batch. {nobody}: " in run(*files, "--url", nobody, "--wait", 0, status=1)
    assert "does not answer as Tokenloom does" in run(*files, "--url", tiny.url + "/other", status=1)
    assert "not gRPC's" in run(*files, "--url", f"http://{tiny.address}", status=1)
    for key in b'"model_id": "', b'"fingerprint": "':
        with (
            proxy(tiny, lambda *_: "freeze") as first,
            proxy(tiny, lambda *_: "freeze", lambda reply, key=key: reply.replace(key, key + b"other")) as second,
        ):
            assert "must serve the same model" in run(*files, "--url", first.url, "--url", second.url, status=1)
    write(files[0], [row("a", prompt="a", model="gpt")])
    assert "see --served-model-name" in run(*files, "--url", tiny.url, status=1)


def test_replies_of_another_fingerprint_are_kept_only_on_request(tiny, files, unbroken):
    first = unbroken.read_bytes().splitlines(keepends=True)[0]
    with proxy(tiny, edit=other_fingerprint) as other:
        files[1].write_bytes(first)
        assert "see --mix-fingerprints" in run(*files, "--url", other.url, status=1)
        assert files[1].read_bytes() == first
        run(*files, "--url", other.url, "--url", tiny.url)
        assert results(files[1]) == results(unbroken)
        files[1].write_bytes(first)
        run(*files, "--url", other.url, "--mix-fingerprints")
    assert other_fingerprint(first) != first
    assert files[1].read_bytes().count(b'"system_fingerprint": "other') == len(ROWS) - 1


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ("", {}, "name a model to start"),
        ("--url http://a --model m", {}, "--model is for a server that the batch starts"),
        ("--url http://a --quantize int8", {}, "--quantize is for a server that the batch starts"),
        ("--model m --max-model-len 9", {}, "^--max-model-len is a flag of vLLM; use --max-total-tokens$"),
        ("--model m --parts 2", {}, "--parts needs --part"),
        ("--model m --part 2 --parts 2", {}, "counts from 0"),
        ("--model m", {"JOB_COMPLETION_INDEX": "0"}, "give the number of parts"),
        ("--model m --parts 1", {"JOB_COMPLETION_INDEX": "3"}, ((), "m", 0)),
        ("--model m --parts 4 --part 1", {"JOB_COMPLETION_INDEX": "3", "TOKENLOOM_URL": "http://a"}, ((), "m", 1)),
        ("--url http://a,http://b", {"MODEL_ID": "m"}, (("http://a", "http://b"), "", 0)),
        ("", {"MODEL_ID": "m"}, ((), "m", 0)),
    ],
)
def test_flags_and_variables(monkeypatch, flags, variables, expected):
    found = []
    monkeypatch.setattr(command, "batch", lambda one, settings: found.append((one.url, settings.model_id, one.part)))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if isinstance(expected, str):
        with pytest.raises(Exception, match=expected):
            run("in", "out", *flags.split())
    else:
        run("in", "out", *flags.split())
        assert found == [expected]
