"""What one device can show of several ranks, in one process."""

import gc

import pytest
import torch
import torch.distributed as dist
from greenlet import greenlet

import checkpoints
from comparing import PROMPT
from families import OPTIONS
from gpu.place import HALF, ON_GPU, backend
from operations import buffer, transformer
from servers import extended
from tokenloom_cli.loading import model
from tokenloom_common.config import Limits
from tokenloom_common.decoding import Decoding
from tokenloom_common.settings import Settings
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_server.backends.interface import Span
from tokenloom_server.backends.triton.device import Device
from tokenloom_server.exchange import CollectiveExchange, Exchange
from tokenloom_server.runner import StepRunner
from tokenloom_server.sampler import Sampler

REAL = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
SIZES = checkpoints.LLAMA | {"num_hidden_layers": 1} | (REAL | {"head_dim": 64} if ON_GPU else {})
MIXED = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 45}


class TakingTurns(Exchange):
    """Each rank is a greenlet, which gives way to the others in a gather."""

    def __init__(self, one, rank, board):
        super().__init__(one, rank, len(board))
        self._board = board

    def gather(self, program, buffer, parts, slots=1):
        def swap(rows):
            self._board[self.rank] = buffer[: rows * slots, parts[self.rank]].clone()
            greenlet.getcurrent().parent.switch()
            for part, columns in zip(parts, self._board, strict=True):
                buffer[: rows * slots, part] = columns
            greenlet.getcurrent().parent.switch()

        program.call(swap)


def load(folder, one, exchange):
    loaded, limits = model.load(folder, Settings(str(folder))), Limits(639, 640, 640, 640, 4, 639, 639, state_slots=3)
    served, _ = transformer(loaded.form, one, limits, exchange)
    one.make_pool(20)
    return served, loaded.text


def logits(folder, ranks):
    board, found, tokens = [None] * ranks, [], PROMPT[: 300 if ON_GPU else 5]

    def run(rank):
        served, _ = load(folder, one := backend(HALF), TakingTurns(one, rank, board))
        served.forward(tokens, [Span(0, len(tokens), [range(20)])], answered=1)
        found.append(served.logits([0, len(tokens) - 1])[:2].cpu())

    running = [greenlet(run) for _ in board]
    while not running[0].dead:
        for rank, one in enumerate(running):
            one.switch(rank)
    return found


@pytest.mark.parametrize(("family", "options"), [("llama", {}), extended("qwen3_moe", MIXED)])
def test_logits_have_the_same_bits_on_1_and_3_ranks(family, options, tmp_path):
    folder = checkpoints.save(checkpoints.random_model(family, SIZES, **options), tmp_path)
    (whole,) = logits(folder, 1)
    assert whole.isfinite().all()
    assert [one.equal(whole) for one in logits(folder, 3)] == [True] * 3


def test_a_decoding_layer_has_seven_launches_unless_one_span_sees_anothers_row(tmp_path, monkeypatch):
    folder = checkpoints.save(checkpoints.random_model("llama", SIZES | {"num_hidden_layers": 2}), tmp_path)
    (served, _), launch, names = load(folder, one := backend(HALF), Exchange(one)), Device.launch, []
    monkeypatch.setattr(Device, "launch", lambda *a, **k: names.append(a[1].fn.__name__) or launch(*a, **k))

    def run(*spans):
        names.clear()
        served.forward([PROMPT[span.start + at] for span in spans for at in range(span.length)], spans, len(spans))
        first_layer = names[1 : [at for at, name in enumerate(names) if name == "norm"][2]]
        return first_layer, served.logits([0])[0].clone()

    run(Span(0, 15, [[0]]))
    launches, sharing = run(Span(16, 1, [[0, 1]]), Span(15, 1, [[0]]))
    assert len(launches) == 8
    launches, alone = run(Span(16, 1, [[0, 2]]))
    assert launches == ["norm", "product", "attend", "product", "norm", "product", "product"]
    assert alone.equal(sharing)


ONE_OF_EACH = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
BRIEF = {
    "deepseek_v3": {
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    },
    "gemma4_text": {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    | {"num_kv_shared_layers": 1, "attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 264},
    "gpt_oss": {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "mamba_num_heads": 2},
    "qwen3_next": ONE_OF_EACH | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
}


@pytest.mark.parametrize("family", BRIEF)
def test_newer_parts_match_transformers_and_keep_their_bits_in_chunks_and_from_a_snapshot(family, tmp_path):
    oracle, tokens = checkpoints.random_model(family, **OPTIONS[family] | BRIEF[family]), PROMPT[:7]
    served, _ = load(checkpoints.save(oracle, tmp_path), one := backend(torch.float32, groups=3), Exchange(one))

    def run(start, end, state, *saves):
        served.forward(tokens[start:end], [Span(start, end - start, [[0], [1], [2]], state=state, saves=saves)], 1)
        return served.logits([end - start - 1])[0].to("cpu", copy=True)

    whole = run(0, 7, 0, (5, 1), (7, 0))
    torch.testing.assert_close(whole, oracle(torch.tensor([tokens])).logits[0, -1], atol=1e-3, rtol=0)
    run(5, 6, 1, (6, 2))
    assert run(6, 7, 2, (7, 2)).equal(whole)


def test_a_collective_replays_inside_a_graph(tmp_path):
    one, store = backend(HALF), dist.FileStore(str(tmp_path / "store"), 1)
    kind = dist.get_default_backend_for_device(one.device)
    dist.init_process_group(kind, store=store, rank=0, world_size=1, device_id=one.device if ON_GPU else None)
    try:
        program, (x, out) = one.program(), (buffer(one, torch.zeros(8, 40), torch.float32) for _ in range(2))
        program.scale(x, out, 2)
        CollectiveExchange(one, 0, 1).gather(program, out, [slice(0, 40)])
        one.capture([4])
        for value in 1, 2:
            x.fill_(value)
            program.run([0] * 3)
            dist.broadcast(one.latest, 0)
            assert out[:, 39].tolist() == [2 * value] * 4 + [0] * 4
    finally:
        one = program = None
        gc.collect()  # NCCL would wait for the graphs that hold its kernels.
        dist.destroy_process_group()


def test_the_answer_to_a_step_that_draws_nothing_waits_for_the_device(tiny_folder):
    served, text = load(tiny_folder, one := backend(torch.float32), Exchange(one))
    fence, waits = one.fence, []
    one.fence = lambda: lambda wait=fence(): waits.append(wait())  # noqa: B008
    runner = StepRunner(served, None, one, Sampler(text.tokenizer_json, text.vocab_size))
    admit = wire.Admit(tokens=[5, 6], prompt_length=2, decoding=Decoding().to_json())
    answer = runner.start(
        wire.Step(admit=[admit], new_blocks=[wire.NewBlocks(blocks=[0])], spans=[wire.Span(tokens=[5])])
    )
    assert not waits
    answer()
    assert waits
