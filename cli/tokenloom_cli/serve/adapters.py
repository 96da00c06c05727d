"""Prepares adapters for the shards, at the start and when the router asks."""

import hashlib
import math
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from loguru import logger

from tokenloom_cli.hub import snapshots
from tokenloom_cli.loading.model import Model
from tokenloom_cli.serve.sizing import Sizing
from tokenloom_common.config import ANY_MODEL, Adapter, AdapterAnswer, DiscardAdapter, PrepareAdapter
from tokenloom_common.errors import FatalError, one_line
from tokenloom_common.settings import Backend, Settings
from tokenloom_model.checkpoints import model_folder, peft
from tokenloom_model.checkpoints.formats import require_floats
from tokenloom_model.checkpoints.safetensors import Safetensors, check_content
from tokenloom_model.description import Description
from tokenloom_server.config import MOST_ADAPTERS

_MAX_NAME = 256
_MAX_SOURCE = 4096


class AdapterStore:
    """The router keeps the very bytes that were checked, so no change to the source can reach a later restart."""

    def __init__(self, settings: Settings, model: Model, size: Sizing) -> None:
        self._bytes: list[int] = []  # For each adapter that is loaded.
        self._models_names = *ANY_MODEL, settings.model_id, *settings.served_model_name  # They outlast an update.
        self.move_to(settings, model, size)

    def move_to(self, settings: Settings, model: Model, size: Sizing) -> None:
        self._settings, self._model, self._size = settings, model, size

    def at_start(self, name: str, source: str) -> Adapter:
        answer = self._prepare(name, source, update=False)
        if answer.adapter is None:
            raise FatalError(f"--lora-adapters: the {answer.field} of {name!r:.300} {answer.refusal}")
        return answer.adapter

    def handle(self, message: PrepareAdapter | DiscardAdapter, reply: Callable[[object], None]) -> None:
        """Returns at once, so that the launcher goes on watching its children during a download."""
        if isinstance(message, DiscardAdapter):
            self._bytes.remove(message.memory)
            logger.bind(adapter=message.name).info(f"Unloaded the adapter {message.name!r}")
            return
        threading.Thread(
            target=lambda: reply(self._prepare(message.name, message.source, update=True)), daemon=True
        ).start()

    def _prepare(self, name: str, source: str, update: bool) -> AdapterAnswer:
        for part, text, limit in ("name", name, _MAX_NAME), ("source", source, _MAX_SOURCE):
            if not (1 <= len(text) <= limit and text.isprintable()):
                return AdapterAnswer(None, f"must be 1 to {limit} printable characters", part)
        if name in self._models_names:
            return AdapterAnswer(None, "already means the model without an adapter", "name")
        try:
            adapter = self._read(name, snapshots.resolve_adapter(source, update, self._check_room))
        except Exception as error:  # The router is waiting for an answer, whatever went wrong.
            return AdapterAnswer(None, f"cannot be loaded: {one_line(error)}")
        logger.bind(adapter=name).info(f"Loading the adapter {name!r} from {source!r}")
        return AdapterAnswer(adapter)

    def _read(self, name: str, source: Path) -> Adapter:
        assert isinstance(self._model.form, Description)  # The fallback has refused the flags.
        config = model_folder.read_json(source / peft.CONFIG)
        original = next((source / file for file in model_folder.ADAPTER_FILES if (source / file).is_file()), None)
        if original is None:
            raise FatalError(f"{source / model_folder.ADAPTER_FILES[0]} is missing")
        self._check_room(original.stat().st_size)
        content = _converted(original) if original.suffix == ".bin" else original.read_bytes()
        check_content(content, shown_as=original)
        file = Safetensors.of_memory(bytearray(content))
        stored = file.tensors
        plan = peft.plan(config, {name: tensor.shape for name, tensor in stored.items()}, self._model.form)
        require_floats(file, stored)
        if plan.virtual_tokens >= self._size.limits.max_input_tokens:
            raise FatalError(f"its {plan.virtual_tokens} virtual tokens leave no room under --max-input-tokens")
        # The router's copy, and at most the whole adapter on each rank.
        size = (1 + self._settings.shards) * 4 * sum(math.prod(tensor.shape) for tensor in stored.values())
        self._check_room(size)

        digest = hashlib.sha256((hashlib.sha256(content).hexdigest() + repr(plan)).encode()).hexdigest()
        self._bytes.append(size)
        return Adapter(name, digest, plan.virtual_tokens, size, plan.to_json(), content)

    def _check_room(self, size: int) -> None:
        if self._settings.backend is Backend.triton and len(self._bytes) >= MOST_ADAPTERS:
            raise FatalError(f"the triton backend holds at most {MOST_ADAPTERS:,} adapters; unload one")
        left = self._size.spare_bytes - sum(self._bytes)
        if size > left:
            raise FatalError(
                f"it needs {size / 1e6:,.0f} MB, and the model, the KV pool and other adapters leave "
                f"{left / 1e6:,.0f} MB; unload one, or lower --max-batch-total-tokens"
            )


def _converted(pickled: Path) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as folder:
        Path(folder, model_folder.PICKLE).symlink_to(pickled.absolute())
        snapshots.convert_if_pickled(Path(folder))
        return Path(folder, model_folder.SAFETENSORS).read_bytes()
