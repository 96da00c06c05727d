"""Gets other weights ready while the old ones serve, and tries them out."""

import asyncio
from dataclasses import dataclass

from tokenloom_common import object_urls
from tokenloom_common.config import DEFAULT_TENANT, Deployment
from tokenloom_common.errors import FatalError
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_router.admission.caller import Caller
from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.requests.inputs import RawInputs
from tokenloom_router.requests.request import RawRequest
from tokenloom_router.runtime.link import Link
from tokenloom_router.runtime.service import Service
from tokenloom_router.runtime.shards.hosts import Hosts

_MAX_CHARACTERS = 4096


@dataclass(frozen=True)
class Version:
    service: Service
    weights: wire.Weights  # With a Hub model's commit for its revision, so that a host that joins later finds it.
    revision: str = ""  # As it was asked for.

    @classmethod
    def of(cls, service: Service, source: str = "", revision: str = "") -> "Version":
        deployment = service.deployment
        commit = "" if object_urls.parse(deployment.source) else deployment.commit
        return cls(service, wire.Weights(source=source, revision=commit, fingerprint=deployment.fingerprint), revision)


def refusal(problem: object) -> InvalidArgumentError:
    return InvalidArgumentError("source", f"cannot be loaded, so the old weights still serve: {problem}")


async def prepare(hosts: Hosts, link: Link, old: Version, source: str, revision: str, adapter_bytes: int) -> Version:
    for field, text in ("source", source), ("revision", revision):
        if len(text) > _MAX_CHARACTERS or not text.isprintable():
            raise InvalidArgumentError(field, f"may have at most {_MAX_CHARACTERS} characters, all printable")
    if not source:
        source, revision = old.weights.source, revision or old.revision
    try:
        object_urls.parse(source)  # It refuses a URL with credentials, before any log line can quote it.
        asked = wire.Weights(source=source, revision=revision)
        await hosts.prepare(wire.Prepare(weights=asked, adapter_bytes=adapter_bytes))
        deployment = link.latest(Deployment)
        _check_fit(old.service.deployment, deployment, adapter_bytes)
        return Version.of(await asyncio.to_thread(old.service.with_model, deployment), source, revision)
    except Exception as error:  # Nothing in the new files may end the server.
        raise refusal(error) from None


def _check_fit(old: Deployment, new: Deployment, adapter_bytes: int) -> None:
    had, has = (" and ".join(one.text.pooling.tasks) if one.text.pooling else "generate" for one in (old, new))
    if has != had:
        raise FatalError(f"that model can {has}, and callers expect one that can {had}")
    if old.text.chat_template and not new.text.chat_template:
        raise FatalError("that model has no chat template, so chat calls would fail")
    if old.text.images and not new.text.images:
        raise FatalError("that model reads no images, so calls that have them would fail")
    if adapter_bytes and new.shape != old.shape:
        raise FatalError("that model has another architecture than the adapters were made for; unload them first")


async def try_out(service: Service) -> None:
    """Raises if the model cannot answer at all, as when its training has diverged."""
    caller = Caller("UpdateModel", {}, tenant=DEFAULT_TENANT)
    if pooling := service.deployment.text.pooling:
        await service.pool(caller, RawInputs(pooling.tasks[-1], ["."]))
        return
    async with service.generate(caller, [RawRequest(prompt=[0], max_new_tokens=1, num_beams=1)], False) as (one,):
        await one.choices()
