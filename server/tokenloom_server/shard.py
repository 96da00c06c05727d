"""One rank's part of the model: loaded by its constructor, and ready for steps after `start`."""

import ctypes
import sys

import torch
from loguru import logger

from tokenloom_common.cache import BLOCK_TOKENS, blocks_for
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Backend
from tokenloom_model.cache_plan import plan_cache
from tokenloom_model.description import Description
from tokenloom_server.backends.choice import make_backend
from tokenloom_server.config import Fallback, ShardConfig
from tokenloom_server.exchange import CollectiveExchange, Exchange, SharedMemory, SharedMemoryExchange
from tokenloom_server.layers.recorder import Rank
from tokenloom_server.pooling_runner import PoolingRunner
from tokenloom_server.runner import Runner, StepRunner, warm_up
from tokenloom_server.sampler import Sampler
from tokenloom_server.transformer import DraftHead, Transformer
from tokenloom_server.vision.inputs import ImageInputs
from tokenloom_server.vision.tower import ImageTower
from tokenloom_server.weights import Weights


class Shard:
    def __init__(self, config: ShardConfig, memory: SharedMemory | None, rank: int) -> None:
        self._config = config
        self._rank = rank
        model = config.model
        self._plan = None if isinstance(model, Fallback) else plan_cache(model.architecture)
        self.backend = backend = make_backend(config, rank, len(self._plan.groups) if self._plan else 1)
        # Whether a step may start while the last one's answer is awaited.
        self.overlaps = config.settings.backend is Backend.triton and config.settings.steps_in_flight > 1
        pools = isinstance(model, Description) and model.architecture.pooler
        sampler = Sampler(config.tokenizer_json, config.vocab_size) if rank == 0 and not pools else None
        self._exchange = self._make_exchange(memory)
        if isinstance(model, Fallback):
            from tokenloom_server.fallback import FallbackRunner  # No other model pays for importing transformers.

            assert sampler
            self.runner: Runner = FallbackRunner(config, model, backend, sampler)
        else:
            blocks = self._blocks(config.limits.max_batch_total_tokens)
            place = Rank(
                backend,
                self._exchange,
                config.limits,
                blocks,
                config.settings.cpu_embedding,
                config.settings.int8_cache,
            )
            if pools:
                self.runner = PoolingRunner(weights := Weights(model, backend), place, plan_cache(model.architecture))
                self._log_held(weights, model, "model")
            else:
                self.runner = StepRunner(*self._load(model, place), backend, sampler)
        backend.finish_loading()
        if sys.platform == "linux":
            ctypes.CDLL(None).malloc_trim(0)  # Loading leaves hundreds of megabytes of freed heap behind.

    def start(self) -> int:
        """Once the ranks have joined. Returns the number of KV blocks."""
        config = self._config
        least, most = config.pool_range or (config.limits.max_batch_total_tokens,) * 2
        blocks = self.backend.start(self._blocks(most))
        if blocks < self._blocks(least):
            room = blocks // self._blocks(BLOCK_TOKENS) * BLOCK_TOKENS
            raise FatalError(
                f"too little memory: {self.backend.device} has room for a KV pool of {room:,} tokens, and "
                f"{least:,} are needed; raise --cuda-memory-fraction, or lower --max-total-tokens or "
                "--max-batch-total-tokens"
            )
        self._exchange.check()
        groups = len(self._plan.groups) if self._plan else 1
        result = warm_up(
            self.runner, groups, config.encoder_decoder, bool(config.draft), isinstance(self.runner, PoolingRunner)
        )
        if isinstance(config.model, Fallback) and result and result.spans[0].error:
            raise FatalError(result.spans[0].error)
        return blocks

    def _blocks(self, tokens: int) -> int:
        return blocks_for(tokens) * (self._plan.blocks_per_position if self._plan else 1)

    def _make_exchange(self, memory: SharedMemory | None) -> Exchange:
        settings = self._config.settings
        if settings.shards == 1:
            return Exchange(self.backend)
        if memory is None:
            return CollectiveExchange(self.backend, self._rank, settings.shards)
        return SharedMemoryExchange(self.backend, self._rank, settings.shards, memory, settings.step_timeout)

    def _load(self, model: Description, place: Rank) -> tuple[Transformer, Transformer | DraftHead | None]:
        config, weights = self._config, Weights(model, self.backend)
        headed = bool(config.draft and config.draft.architecture.draft_head)
        images = None
        if config.tower and config.images:
            images = ImageInputs(ImageTower(own := Weights(config.tower, self.backend), place), config.images)
            self._log_held(own, config.tower, "image tower")
        served = Transformer(weights, place, plan_cache(model.architecture), config.vocab_size, headed, images)
        self._log_held(weights, model, "model")
        if not config.draft:
            return served, None
        weights, cache = Weights(config.draft, self.backend), plan_cache(config.draft.architecture, draft=True)
        draft = (
            DraftHead(weights, place, cache, served)
            if headed
            else Transformer(weights, place, cache, config.vocab_size)
        )
        self._log_held(weights, config.draft, "draft model")
        return served, draft

    def _log_held(self, weights: Weights, description: Description, role: str) -> None:
        held, whole = weights.held.size, description.parameter_count() * self.backend.dtype.itemsize
        logger.bind(shard=self._rank, weight_bytes=held, model_bytes=whole).info(
            f"Holding {held / 1e6:,.0f} MB of weights for shard {self._rank}, "
            f"{held / whole:.0%} of what the whole {role} takes in {self._config.dtype}"
        )


def is_out_of_memory(error: Exception) -> bool:
    # torch's allocator for the CPU raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
