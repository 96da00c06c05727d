"""Prepares adapters for the shards, at the start and when the router asks."""

import hashlib
import math
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from loguru import logger

from tokenloom_cli import checkpoint, hub, peft_format
from tokenloom_cli.model import Model
from tokenloom_cli.settings import Backend, Settings
from tokenloom_cli.sizing import Sizing
from tokenloom_common.config import ANY_MODEL, Adapter, AdapterAnswer, DiscardAdapter, PrepareAdapter
from tokenloom_common.errors import FatalError, one_line
from tokenloom_server.config import ADAPTER_PLAN, ADAPTER_TENSORS, MOST_ADAPTERS
from tokenloom_server.models.description import Description

_MAX_NAME = 256
_MAX_SOURCE = 4096


class AdapterStore:
    """The shards read a private copy that has been checked, so no change to the source can make them fail."""

    def __init__(self, folder: Path, settings: Settings, model: Model, size: Sizing) -> None:
        self._folder = folder
        self._settings = settings
        self._model = model
        self._size = size
        self._bytes: dict[Adapter, int] = {}

    def at_start(self, name: str, source: str) -> Adapter:
        answer = self._prepare(name, source, update=False)
        if answer.adapter is None:
            raise FatalError(f"--lora-adapters: the {answer.field} of {name!r:.300} {answer.refusal}")
        return answer.adapter

    def handle(self, message: PrepareAdapter | DiscardAdapter, reply: Callable[[object], None]) -> None:
        """Returns at once, so that the launcher goes on watching its children during a download."""
        if isinstance(message, DiscardAdapter):
            del self._bytes[message.adapter]
            shutil.rmtree(message.adapter.folder, ignore_errors=True)
            logger.bind(adapter=message.adapter.name).info(f"Unloaded the adapter {message.adapter.name!r}")
            return
        threading.Thread(
            target=lambda: reply(self._prepare(message.name, message.source, update=True)), daemon=True
        ).start()

    def _prepare(self, name: str, source: str, update: bool) -> AdapterAnswer:
        for part, text, limit in ("name", name, _MAX_NAME), ("source", source, _MAX_SOURCE):
            if not (1 <= len(text) <= limit and text.isprintable()):
                return AdapterAnswer(None, f"must be 1 to {limit} printable characters", part)
        if name in (*ANY_MODEL, self._settings.model_id, *self._settings.served_model_name):
            return AdapterAnswer(None, "already means the model without an adapter", "name")
        copy = None
        try:
            copy = Path(tempfile.mkdtemp(prefix="adapter-", dir=self._folder))
            adapter = self._copy_and_check(name, hub.resolve_adapter(source, update), copy)
        except Exception as error:  # The router is waiting for an answer, whatever went wrong.
            if copy:
                shutil.rmtree(copy, ignore_errors=True)
            return AdapterAnswer(None, f"cannot be loaded: {one_line(error)}")
        logger.bind(adapter=name).info(f"Loading the adapter {name!r} from {source!r}")
        return AdapterAnswer(adapter)

    def _copy_and_check(self, name: str, source: Path, copy: Path) -> Adapter:
        assert isinstance(self._model.form, Description)  # The fallback has refused the flags.
        config = checkpoint.read_json(source / peft_format.CONFIG)
        original = next((source / file for file in checkpoint.ADAPTER_FILES if (source / file).is_file()), None)
        if original is None:
            raise FatalError(f"{source / checkpoint.ADAPTER_FILES[0]} is missing")
        self._check_room(original.stat().st_size)
        if original.suffix == ".bin":
            (copy / checkpoint.PICKLE).symlink_to(original)
            hub.convert_if_pickled(copy)
        else:
            shutil.copyfile(original, copy / ADAPTER_TENSORS)
        stored = checkpoint.read_header(copy / ADAPTER_TENSORS, shown_as=original)
        plan = peft_format.plan(config, {name: tensor.shape for name, tensor in stored.items()}, self._model.form)
        checkpoint.require_floats(stored)
        if plan.virtual_tokens >= self._size.limits.max_input_tokens:
            raise FatalError(f"its {plan.virtual_tokens} virtual tokens leave no room under --max-input-tokens")
        # The copy, whose folder may be in memory, and at most the whole adapter on each rank.
        size = (1 + self._settings.num_shard) * 4 * sum(math.prod(tensor.shape) for tensor in stored.values())
        self._check_room(size)

        (copy / ADAPTER_PLAN).write_text(plan.to_json())
        digest = hashlib.sha256((checkpoint.verified_sha256(copy / ADAPTER_TENSORS) + repr(plan)).encode()).hexdigest()
        adapter = Adapter(name, str(copy), digest, plan.virtual_tokens)
        self._bytes[adapter] = size
        return adapter

    def _check_room(self, size: int) -> None:
        if self._settings.backend is Backend.triton and len(self._bytes) >= MOST_ADAPTERS:
            raise FatalError(f"the triton backend holds at most {MOST_ADAPTERS:,} adapters; unload one")
        left = self._size.spare_bytes - sum(self._bytes.copy().values())
        if size > left:
            raise FatalError(
                f"it needs {size / 1e6:,.0f} MB, and the model, the KV pool and other adapters leave "
                f"{left / 1e6:,.0f} MB; unload one, or lower --max-batch-total-tokens"
            )
