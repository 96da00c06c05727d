"""The router's side of an update. Processes, failed loads and crashes are in end_to_end/test_updates.py."""

import asyncio
import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import checkpoints
from embedded import Embedded, plan_of, settings_of
from servers import ADMIN_KEY, eventually, refusal
from tokenloom_cli.serve.adapters import AdapterStore
from tokenloom_cli.serve.models import check_trust
from tokenloom_common.errors import FatalError
from tokenloom_router.runtime.gate import Gate
from tokenloom_router.runtime.service import Service
from tokenloom_router.runtime.shards.hosts import Hosts

SLOTS = 8


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    first = checkpoints.save(checkpoints.random_model(), folder / "first")
    checkpoints.edit_json(first / "config.json", max_position_embeddings=100_000)
    return str(first), str(checkpoints.trained(first, folder / "second"))


def test_calls_that_have_waited_are_not_refused_for_coming_together(folders, monkeypatch):
    callers, hold = [], Gate.hold_weights
    monkeypatch.setattr(Gate, "hold_weights", lambda gate, caller: callers.append(caller) or hold(gate, caller))
    flags = "--admin-key", ADMIN_KEY, "--max-concurrent-requests", SLOTS
    with Embedded(folders[0], *flags) as server, ThreadPoolExecutor(SLOTS) as pool:
        next(endless := server.stream("a", max_new_tokens=90_000, ignore_eos=True))
        update = server.begin_update(source=folders[1])
        fields = {"n": SLOTS - 1, "temperature": 1, "max_new_tokens": 8}
        waiting = [pool.submit(server.generate, "a", **fields) for _ in range(SLOTS)]
        eventually(lambda: sum(one.was_paused for one in callers) == SLOTS)
        assert "the queue for the new weights is full" in refusal(server.generate, "a").details()
        endless.cancel()
        assert {one.result().details.fingerprint for one in waiting} == {update.result().fingerprint}


def test_a_server_is_not_ready_while_its_update_waits_for_a_host(folders, monkeypatch):
    returns, stop = [], Hosts.stop

    async def stop_and_leave(hosts, unload):
        await stop(hosts, unload)
        hosts.leave(0, send := hosts._present[0])
        returns.append(partial(asyncio.get_running_loop().call_soon_threadsafe, hosts.arrive, 0, send))

    with Embedded(folders[0], "--admin-key", ADMIN_KEY) as server:
        monkeypatch.setattr(Hosts, "stop", stop_and_leave)
        update = server.begin_update(source=folders[1])
        eventually(lambda: server.probes("readiness") == (False, 503))
        returns.pop()()
        assert update.result().fingerprint == server.generate("a", max_new_tokens=1).details.fingerprint
        assert server.probes("readiness") == (True, 200)


def test_a_model_that_would_fail_chat_calls_is_refused(folders, tmp_path):
    bare = shutil.copytree(folders[1], tmp_path / "bare")
    (bare / "chat_template.jinja").unlink()
    with Embedded(folders[0], "--admin-key", ADMIN_KEY) as server:
        assert "no chat template" in refusal(server.admin, "UpdateModel", source=str(bare)).details()


def test_earlier_models_are_freed(folders, monkeypatch):
    vocabularies, read = [], Service._read_model

    def read_and_note(service, deployment):
        read(service, deployment)
        vocabularies.append(weakref.ref(service.vocabulary))

    monkeypatch.setattr(Service, "_read_model", read_and_note)
    with Embedded(folders[0], "--admin-key", ADMIN_KEY) as server:
        gc.disable()  # A busy router seldom has a full collection.
        try:
            for step in range(1, 5):
                server.admin("UpdateModel", source=folders[step % 2])
                assert server.generate("a", max_new_tokens=1).choices
            assert [one() is not None for one in vocabularies[:3]] == [False] * 3
        finally:
            gc.enable()


def test_no_adapter_can_take_the_name_that_callers_know(folders):
    first, second = map(plan_of, folders)
    store = AdapterStore(first.settings, first.model, first.size)
    store.move_to(second.settings, second.model, second.size)
    with pytest.raises(FatalError, match="already means the model"):
        store.at_start(folders[0], "./any")


def test_trust_in_remote_code_covers_no_other_source_or_revision(tmp_path):
    trusting = settings_of("--model-id", "org/model", "--revision", "audited", "--trust-remote-code")
    check_trust(trusting, "org/model", "audited")
    check_trust(trusting, str(tmp_path), None)
    for other in ("org/model", "refs/pr/7"), ("org/model", None), ("org/other", "audited"), ("s3://a/b", None):
        check_trust(settings_of("--model-id", "org/model"), *other)
        with pytest.raises(FatalError, match="covers only folders"):
            check_trust(trusting, *other)
