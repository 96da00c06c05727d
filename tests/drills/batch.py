"""`launcher batch` at full size: through kills, in flat memory, and as fast as `launcher bench`."""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

import batches
import checkpoints
from servers import LAUNCHER, SMOL, Server, eventually, is_alive, launcher, role

ROWS = 10_000
WORDS = "river stone bread winter market letter garden engine harbour window mountain doctor silver music road".split()  # noqa: SIM905


@contextlib.contextmanager
def running(*arguments):
    with subprocess.Popen([LAUNCHER, "batch", *map(str, arguments), "--log-level", "warning"]) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_lines(process, out, count):
    while batches.count_lines(out) < count:
        assert process.poll() is None, "the batch ended early"
        time.sleep(0.1)


def peak_memory(*arguments):
    """The most MiB that each process has held, by the kernel's own count."""
    peaks = {}
    with running(*arguments) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, OSError, IndexError):
                parent = psutil.Process(process.pid)
                for name, one in [("launcher", parent), *((role(one), one) for one in parent.children(recursive=True))]:
                    status = Path(f"/proc/{one.pid}/status").read_text()
                    if name:
                        peaks[name] = round(int(status.split("VmHWM:")[1].split()[0]) / 1024, 1)
            time.sleep(0.1)
    assert process.returncode == 0
    return peaks | {"all": round(sum(peaks.values()), 1)}


def kills(folder, model):
    source, out = batches.write(folder / "kills.jsonl", batches.sampled_rows(ROWS)), folder / "killed.jsonl"
    assert launcher("batch", source, folder / "unbroken.jsonl", "--model", model).returncode == 0
    unbroken = batches.results(folder / "unbroken.jsonl")
    assert [line["response"]["status_code"] for line in unbroken.values()] == [200] * ROWS
    for kill in range(1, 6):
        with running(source, out, "--model", model, "--num-shard", 1 + kill % 2) as process:
            wait_for_lines(process, out, kill * ROWS // 7)
            children = psutil.Process(process.pid).children(recursive=True)
        eventually(lambda: not any(map(is_alive, children)), 10)  # noqa: B023
        print(f"SIGKILL {kill} left {batches.count_lines(out)} lines, and no process")
    assert launcher("batch", source, out, "--model", model).returncode == 0
    assert batches.results(out) == unbroken
    print(f"{ROWS} rows, each once, as in the unbroken run")

    out = folder / "replicas.jsonl"
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Server(model, "--threads", 1)) for _ in range(3)]
        process = stack.enter_context(running(source, out, "--url", ",".join(one.url for one in servers)))
        wait_for_lines(process, out, ROWS // 4)
        servers[0].process.kill()
        wait_for_lines(process, out, ROWS // 2)
        (frozen := servers[1].router).suspend()
        stack.callback(frozen.resume)
        assert process.wait(600) == 0
    assert batches.results(out) == unbroken
    print("and the same from three replicas, of which one was killed and one frozen")


def memory(folder, model):
    peaks = []
    for count in ROWS, 10 * ROWS:
        source, out = batches.write(folder / f"{count}.jsonl", batches.sampled_rows(count, 1)), folder / f"{count}.out"
        peaks.append(peak_memory(source, out, "--model", model))
        assert batches.count_lines(out) == count
        print(f"{count} rows, peak MiB: {peaks[-1]}")
    assert all(peaks[1][name] <= 1.2 * peaks[0][name] for name in peaks[0])


def speed(folder, _, count=128, clients=64, runs=3):
    """Taking turns on one server. Each run's prompts start with a number of its own, so none hits another's cache."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(16, 48))) for _ in range(count)]
    rates = {"bench": [], "batch": []}
    with Server(SMOL, "--speculate", 0) as server:
        for run in range(2 * runs):
            bodies = [{"prompt": f"{run}: {text}", "max_tokens": 32} for text in texts]
            if run % 4 in (0, 3):
                flags = "--prompts", batches.write(folder / "prompts.jsonl", bodies), "--concurrency", clients
                report = json.loads(launcher("bench", "--address", server.address, *flags, "--json", "-").stdout)
                rates["bench"].append(report["results"][0]["median_run"]["output_tokens_per_second"])
            else:
                rows = (batches.row(at, temperature=0, **body) for at, body in enumerate(bodies))
                files = batches.write(folder / "speed.jsonl", rows), folder / f"speed-{run}.jsonl"
                log = launcher("batch", *files, "--url", server.url, "--concurrency", clients, "--json-output").stderr
                last = json.loads(log.splitlines()[-1])
                assert last["replies"] == count
                rates["batch"].append(last["output_tokens"] / last["seconds"])
    print("output tokens/s:", {name: list(map(round, found)) for name, found in rates.items()})
    # Runs of one program differ by a few percent.
    assert statistics.median(rates["batch"]) >= 0.97 * statistics.median(rates["bench"])


if __name__ == "__main__":
    checks = {check.__name__: check for check in (kills, memory, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=checks, default=list(checks))
    chosen = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        tiny = checkpoints.save(checkpoints.random_model(), Path(scratch, "tiny"))
        for name in chosen:
            checks[name](Path(scratch), tiny)
