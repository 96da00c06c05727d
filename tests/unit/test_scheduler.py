"""The real scheduler, against a fake shard."""

import subprocess
import sys
import types

import pytest

from simulation import WITH_ENCODER, Simulation, history
from tokenloom_common.cache import BLOCK_TOKENS, CacheGroup
from tokenloom_common.config import Speculation
from tokenloom_common.decoding import Decoding
from tokenloom_common.images import ImageSetup
from tokenloom_router.errors import GenerationError
from tokenloom_router.requests.images.tiles import Tile

GEMMA_3 = CacheGroup(), *[CacheGroup(window=1024)] * 5


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_output_is_the_undisturbed_one_whatever_happens_around_it(first):
    """`make simulate` runs many more."""
    for seed in range(first, first + 100):
        history(seed)


def test_requests_that_each_need_most_of_the_pool_all_finish():
    simulation = Simulation(256 // BLOCK_TOKENS, 64)
    for index in range(8):
        simulation.add([index] * 20, 150)
    simulation.drain()
    assert sum(len(step.admit) for step in simulation.steps) > 8, "nothing was preempted"
    assert [sequence.choice.generated for sequence in simulation.sequences] == [150] * 8


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    simulation = Simulation(100, 50)
    for index in range(6):
        simulation.add([1] * 160 + [index + 2] * 5, 1)
    simulation.drain()
    assert simulation.computed_tokens() == 160 + 6 * 5
    assert [sequence.choice.cached_tokens for sequence in simulation.sequences] == [0] + [160] * 5


def test_blocks_behind_the_window_return_to_the_pool():
    simulation = Simulation(256 // BLOCK_TOKENS, 64, (CacheGroup(window=17),))
    for index in range(8):
        simulation.add([index] * 20, 150)
    simulation.drain()
    assert sum(len(step.admit) for step in simulation.steps) == 8, "with two blocks each, none needs preempting"


def test_windowed_layers_hold_only_their_window_while_a_long_prompt_is_computed():
    tokens = 32_768
    unwindowed = len(GEMMA_3) * tokens // BLOCK_TOKENS
    simulation = Simulation(unwindowed // 4, 2048, GEMMA_3)
    simulation.add([at % 47 for at in range(tokens - 8)], 8)
    simulation.drain()
    assert simulation.scheduler.preemptions == 0
    assert simulation.most_held == 2048 + 5 * 193 < unwindowed / 4


def test_a_hit_needs_the_windows_blocks_and_no_earlier_ones():
    simulation = Simulation(24, 16, (CacheGroup(), CacheGroup(window=17)))
    simulation.add([1] * 257, 1)
    simulation.drain()
    (again,) = simulation.add([1] * 257, 1)
    simulation.drain()
    (shorter,) = simulation.add([1] * 193, 1)
    simulation.drain()
    assert again.choice.cached_tokens == 256
    assert shorter.choice.cached_tokens < 192, "the pool has no room for the window's blocks at every length"


def test_a_long_prompts_passed_blocks_push_nothing_out_and_a_branch_is_remembered():
    def cached(prompt):
        (sequence,) = simulation.add(prompt, 1)
        simulation.drain()
        return sequence.choice.cached_tokens

    simulation = Simulation(6 * 120, 64, (CacheGroup(), *[CacheGroup(window=64)] * 5))
    chat, shared = [9] * 161, [1] * 320
    assert [cached(chat), cached(shared + [2] * 2000), cached(chat)] == [0, 0, 160]
    cached(shared + [3] * 800)
    assert cached(shared + [4] * 800) == 320


def test_chunks_shrink_as_a_prompt_gets_deeper():
    simulation = Simulation(2000, 400, depth=1000)
    simulation.add([1] * 8000, 1)
    simulation.add([1] * 8000 + [2], 1)
    simulation.drain()
    sizes = {span.start: len(span.tokens) for step in simulation.steps for span in step.spans}
    assert [sizes[0], sizes[400], sizes[sorted(sizes)[-3]]] == [400, 285, 64]
    assert simulation.computed_tokens() == 8001


def test_choices_share_their_prompts_blocks():
    simulation = Simulation(100, 500)
    simulation.add([1] * 100, 5, n=4)
    simulation.step()
    assert simulation.scheduler.pool.held == 100 // BLOCK_TOKENS + 4


def test_a_source_is_encoded_once_for_all_that_read_it():
    simulation = Simulation(100, 500, WITH_ENCODER)
    simulation.add([0], 5, source=[1] * 40, n=3)
    simulation.drain()
    (same,), (longer,) = simulation.add([0], 5, source=[1] * 40), simulation.add([0], 5, source=[1] * 41)
    simulation.drain()
    assert sum(admit.encode for step in simulation.steps for admit in step.admit) == 2
    assert (same.choice.cached_tokens, longer.choice.cached_tokens) == (40, 0)


def test_equal_blocks_after_different_prefixes_are_not_shared():
    simulation = Simulation(100, 500)
    simulation.add([1] * 16 + [3] * 17, 2)
    (second,) = simulation.add([2] * 16 + [3] * 17, 2)
    simulation.drain()
    assert second.choice.cached_tokens == 0


def test_the_cache_gives_up_the_oldest_ends_first():
    simulation = Simulation(8, 500)
    for token, length in (1, 65), (2, 81), (1, 65):
        (last,) = simulation.add([token] * length, 1)
        simulation.drain()
    assert last.choice.cached_tokens == 2 * BLOCK_TOKENS


def test_streams_keep_decoding_while_a_long_prompt_is_computed():
    simulation = Simulation(100, 16)
    (stream,) = simulation.add([1], 50)
    simulation.step()
    (long,) = simulation.add([2] * 400, 1)
    for _ in range(10):
        simulation.step()
    assert (stream.choice.generated, long.computed) == (11, 160)


def test_planning_ahead_keeps_two_steps_in_flight_and_wastes_no_row():
    simulation = Simulation(100, 500, ahead=True)
    (first,) = simulation.add([1] * 20, 45)
    simulation.drain()
    assert [span.carried for step in simulation.steps for span in step.spans] == [False] + [True] * 44
    (second,) = simulation.add(first.tokens, 1)
    simulation.drain()
    assert second.choice.cached_tokens == 64, "blocks that end in a carried token are shared too"


def test_no_step_is_planned_ahead_of_a_token_that_a_ban_depends_on():
    simulation = Simulation(100, 16, ahead=True)
    simulation.add([1] * 40, 9, decoding=Decoding(bad_words=[[98, 99]]))
    simulation.add([2], 20)
    simulation.drain()
    carried = [span.sequence for step in simulation.steps for span in step.spans if span.carried]
    assert set(carried) == {2}
    assert len(simulation.steps) <= 3 + 20 + 1, "no sequence sat out a step"


def test_one_sequence_that_cannot_be_carried_does_not_make_the_steps_go_singly():
    simulation = Simulation(100, 16, ahead=True)
    (banning,) = simulation.add([9], 10, decoding=Decoding(no_repeat_ngram_size=2))
    others = [simulation.add([at], 30)[0].id for at in range(3)]
    simulation.drain()
    spans = [span for step in simulation.steps for span in step.spans if span.start]
    assert all(span.carried == (span.sequence in others) for span in spans)
    assert sum(span.sequence == banning.id for span in spans) == 9


def test_planning_ahead_preempts_no_more_often():
    simulations = [Simulation(12, 4096, ahead=ahead) for ahead in (False, True)]
    for simulation in simulations:
        simulation.add(list(range(17)), 14)
        simulation.add([7] * 160, 10, prompt_logprobs=True)
        simulation.drain()
    assert [(one.scheduler.preemptions, one.computed_tokens()) for one in simulations] == [(1, 199)] * 2


def test_an_error_ends_its_own_sequence_only():
    simulation = Simulation(10, 100)
    (bad,), (good,) = simulation.add([1], 5), simulation.add([2], 5)
    simulation.step(tamper=lambda result: setattr(result.spans[0], "error", "not finite"))
    assert isinstance(simulation.calls[bad.id].error, GenerationError)
    simulation.drain()
    assert good.choice.generated == 5


def test_no_library_brings_in_what_would_slow_a_start():
    """`make lint` checks the project's own imports."""

    def imported(module):
        code = f"import sys, {module}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert not imported("tokenloom_router.main, tokenloom_cli.serve.plan") & {"torch", "transformers"}
    assert "transformers" not in imported("tokenloom_server.main")


def test_a_sequence_without_its_mask_sits_out_the_step():
    simulation = Simulation(8, 80)
    (free,), (held,) = simulation.add([2], 9), simulation.add([1], 3)
    simulation.step()
    held.choice.matcher = types.SimpleNamespace(mask=None)
    assert [span.sequence for span in simulation.plan().spans] == [free.id]
    held.choice.matcher = None
    simulation.drain()


def test_no_more_sequences_run_than_the_shards_have_slots_for():
    simulation = Simulation(100, 64, streams=4)
    for tenant in "abcdefghijkl":
        simulation.add([1], 20, tenant=tenant)
    simulation.drain()
    assert max(admit.slot for step in simulation.steps for admit in step.admit) == 7


@pytest.mark.parametrize("budget", [64, 512, 2048])
def test_with_recurrent_layers_requests_that_share_a_prompt_compute_it_twice(budget):
    simulation = Simulation(400, budget, states=64)
    for index in range(16):
        simulation.add([1] * 1024 + [index + 2] * 40, 4)
    simulation.drain()
    assert [sequence.choice.cached_tokens for sequence in simulation.sequences] == [0, 0] + [1024] * 14


@pytest.mark.parametrize("speculation", [None, Speculation(5)])
@pytest.mark.parametrize("change", ["none", "the reply's end is cut", "the thoughts are dropped"])
def test_with_recurrent_layers_a_chats_next_turn_computes_at_most_a_block_more(change, speculation):
    def cached(states, length):
        simulation, history, found = Simulation(100, 64, states=states, speculation=speculation), [], []
        for turn in range(4):
            (sequence,) = simulation.add([*history, *[turn] * length, 41, 42, 43, 44], 30 + length)
            simulation.drain()
            found.append(sequence.choice.cached_tokens)
            thoughtless = sequence.request.prompt[:-4] + sequence.tokens[-9:]
            history = {"none": sequence.tokens, "the reply's end is cut": sequence.tokens[:-5]}.get(change, thoughtless)
        return found

    for length in range(40, 56):
        dense, hybrid = cached(0, length), cached(12, length)
        assert dense[-1] > 100
        assert all(0 <= whole - ours <= BLOCK_TOKENS for whole, ours in zip(dense, hybrid, strict=True))


def test_a_tenant_that_holds_every_slot_for_states_gives_one_up():
    simulation = Simulation(2000, 512, states=16)
    for index in range(16):
        simulation.add([index + 1], 300, tenant="many")
    for _ in range(100):
        simulation.step()
    (long,) = simulation.add([1] * 600, 1, tenant="one")
    for _ in range(10):
        simulation.step()
    assert long.id not in simulation.open
    simulation.drain()


def test_more_requests_than_slots_for_states_leave_room_for_a_shared_snapshot():
    simulation = Simulation(2000, 512, states=16)
    for index in range(40):
        simulation.add([1] * 256 + [index + 2] * 5, 9)
    simulation.drain()
    assert {sequence.choice.cached_tokens for sequence in simulation.sequences[1:]} == {240}


def test_a_long_reply_pushes_no_snapshot_of_another_out():
    simulation = Simulation(100, 64, states=8)
    for prompt, tokens in ([1] * 100, 1), ([2] * 10, 500), ([1] * 100, 1):
        simulation.add(prompt, tokens)
        simulation.drain()
    assert simulation.sequences[-1].choice.cached_tokens == 80


def test_a_block_that_is_computed_again_outlasts_its_earlier_copy():
    """Without a snapshot, the second request computes blocks that are cached, and then needs the rest of the pool."""
    simulation = Simulation(10, 64, states=8)
    for tokens in 40, 120:
        simulation.add([1] * 30, tokens)
        simulation.drain()
    simulation.add(simulation.sequences[-1].tokens[:146], 1)
    simulation.drain()
    assert simulation.sequences[-1].choice.cached_tokens == 144


def with_a_tile(simulation, tenant, tokens):
    tile = Tile(tenant.encode(), 1, 1, tokens, tenant.encode())
    return simulation.add([1] * (tokens + 2), 1, tenant=tenant, tiles=[tile])[0]


def test_a_large_tile_holds_up_neither_a_stream_nor_another_tenants_tile():
    simulation = Simulation(900, 1024, images=ImageSetup(None, 1, 0, 0, (), 2000, 3, 0, 1))
    (stream,), large = simulation.add([1], 200, tenant="text"), with_a_tile(simulation, "large", 2000)
    for _ in range(5):
        simulation.step()
    small = with_a_tile(simulation, "small", 20)
    for _ in range(20):
        simulation.step()
    assert (small.id in simulation.open, large.computed, len(stream.tokens)) == (False, 1, 26)
    work = [sum((one.end - one.start) * one.tile.columns for one in step.encode) for step in simulation.steps]
    assert max(work) <= 128 * 4 + 2000, "a short step's budget, and one token more"


@pytest.mark.parametrize("tenants", [5, 16])
def test_no_tile_is_dropped_while_a_sequence_is_reading_it(tenants):
    simulation = Simulation(2000, 64, images=ImageSetup(None, 1, 0, 0, (), 1024, 2, 1, 0))
    for tenant in "abcdefghijklmnop"[:tenants]:
        with_a_tile(simulation, tenant, 1024)
    simulation.drain()
    assert (simulation.scheduler.tiles.encoded, len(simulation.shard._tiles)) == (tenants, 4)
