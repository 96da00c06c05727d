"""Seeded streams on two shards, through SIGKILLs and SIGSTOPs of ranks."""

import contextlib
import random
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from servers import SMOL, Server, eventually, request, stream_bits

STREAMS = 32


def requests(tokens):
    rng = random.Random(0)
    extras = [{}, {"top_p": 0.9, "repetition_penalty": 1.2}, {"regex": "[a-z ]+", "min_new_tokens": tokens}]
    return [
        request(
            rng.choices(range(100, 40000), k=rng.randint(1, 40)),
            max_new_tokens=tokens,
            temperature=1,
            seed=seed,
            top_logprobs=2,
            tokens_per_message=1,
            ignore_eos=True,
            **extras[seed % 3],
        )
        for seed in range(STREAMS)
    ]


def run(server, tokens, faults=(), rng=None):
    """Returns each stream's bits, and for each fault the seconds until any stream, and then every stream, moved."""
    received = [[] for _ in range(STREAMS)]

    def read(call, messages):
        for message in call:
            messages.append(message)

    def moved(before):
        return [len(now) > count or count == tokens for now, count in zip(received, before, strict=True)]

    def hit(fault):
        with contextlib.suppress(psutil.NoSuchProcess):
            rng.choice(eventually(lambda: server.ranks)).send_signal(fault)

    pauses = []
    with ThreadPoolExecutor(STREAMS) as pool:
        calls = [server.stub.GenerateStream(one, timeout=900) for one in requests(tokens)]
        readers = [pool.submit(read, *pair) for pair in zip(calls, received, strict=True)]
        eventually(lambda: all(received))
        for fault, again in faults:
            time.sleep(rng.random() * 0.1)
            assert not any(reader.done() for reader in readers), "a stream ended before the faults did"
            start, restarts = time.monotonic(), len(server.logs("Restarting"))
            hit(fault)
            eventually(lambda: len(server.logs("Restarting")) > restarts)  # noqa: B023
            before = list(map(len, received))
            if again:  # Before the streams are all back.
                time.sleep(rng.random() * 3)
                hit(again)
                eventually(lambda: len(server.logs("Restarting")) > restarts + 1)  # noqa: B023
                before = list(map(len, received))
            eventually(lambda: any(moved(before)))  # noqa: B023
            first = time.monotonic() - start
            eventually(lambda: all(moved(before)))  # noqa: B023
            pauses.append((fault, again, first, time.monotonic() - start))
        for reader in readers:
            reader.result()
    return list(map(stream_bits, received)), pauses


def main():
    rng, tokens = random.Random(1), 160
    either = lambda: rng.choice([signal.SIGKILL, signal.SIGSTOP])  # noqa: E731
    faults = [(either(), either() if at % 4 == 3 else None) for at in range(16)]
    with Server(SMOL) as server:
        calm, _ = run(server, tokens)
    with Server(SMOL, "--num-shard", 2) as server:
        shaken, pauses = run(server, tokens, faults, rng)
        restarts = len(server.logs("Restarting"))
    same = sum(ours == theirs for ours, theirs in zip(shaken, calm, strict=True))
    print(f"{restarts} faults; {same} of {STREAMS} streams have the calm run's bits")
    for kind in signal.SIGKILL, signal.SIGSTOP:
        firsts, alls = zip(*((first, every) for one, again, first, every in pauses if one == kind and not again))  # noqa: B905
        for who, seconds in ("a stream", firsts), ("every stream", alls):
            figures = f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"
            print(f"{kind.name} alone, {len(seconds)} times, until {who} moves: {figures}")
        assert kind != signal.SIGKILL or max(firsts) < 5
    assert (restarts, same) == (20, STREAMS)


if __name__ == "__main__":
    main()
