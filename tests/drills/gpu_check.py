"""The triton backend's tests and benchmarks on a GPU, in one report. It needs no network and no installed Tokenloom.

Each part is a process with a time limit, the most important first. The report grows line by line, so a run that is cut
short still leaves one. Paths are relative to the top of the checkout.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from drills import wheels

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = [ROOT / name for name in ("cli", "client", "common", "model", "router", "server", "tests")]
LIMIT = 570
# One family for each kernel option that the other tests lack.
FAMILIES = "qwen3_moe", "gemma2", "bloom", "t5", "qwen3_next", "gemma4", "gpt_oss", "deepseek_v3", "nemotron_h"
TESTS = " or ".join(["not (test_a_family or test_every_family)", *FAMILIES])


def parts(work, rehearsal):
    """Each one's command and its most seconds. One with none runs only if `--only` names it."""
    workers = "--numprocesses", str(max(2, min(14, os.cpu_count() - 2))), "--dist", "worksteal"
    tests = ["pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider", *workers, "gpu"]
    tests.append("--ignore=gpu/test_compiling.py")
    # On a GPU, a test that hangs shows where, before the part is ended.
    tests += ["-m", "not extended"] if rehearsal else ["-k", TESTS, "--timeout=200"]
    small, large = ("tiny", "small") if rehearsal else ("1B", "8B")

    def bench(name, shape, seconds):
        return f"{name}-{shape}", (["drills.gpu_bench", name, shape, work], seconds)

    return dict(
        [
            ("card", (["drills.gpu_bench", "card", small, work], 30)),
            bench("serve", large, 130),
            ("tests", (tests, 260)),
            bench("serve", small, 70),
            bench("step", large, 45),
            bench("step", small, 35),
            bench("tiles", large, 0),
            bench("transformers", small, 0),
            bench("transformers", large, 0),
        ]
    )


def environment(work, rehearsal):
    launcher = work / "launcher"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-P", str(ROOT / "launcher.py")])} "$@"\n')
    launcher.chmod(0o755)
    (packages := work / "packages").mkdir(exist_ok=True)
    (packages / "tokenloom_launcher.py").symlink_to(ROOT / "launcher.py")  # Its name once it is installed.
    inherited = [Path(ROOT, entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [*PACKAGES, packages, *inherited])),
        "TESTED_LAUNCHER": str(launcher),
        "TRITON_INTERPRET": "1" if rehearsal else "0",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }


def run(command, seconds, env, report_line):
    """Returns its outcome."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "process_group": 0}
    process = subprocess.Popen([sys.executable, "-u", "-m", *command], env=env, cwd=ROOT / "tests", **options)
    reader = threading.Thread(target=lambda: list(map(report_line, process.stdout)), daemon=True)
    reader.start()
    try:
        outcome = "FAILED" if process.wait(seconds) else "done"
    except subprocess.TimeoutExpired:
        outcome = "OUT OF TIME"
        process.send_signal(signal.SIGINT)  # pytest then prints its failures.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With any launchers, whose children then end by themselves.
        process.wait()
    reader.join(5)
    return outcome


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="PART", help="by the start of a name, such as tests or serve-1B")
    parser.add_argument("--report", type=Path, default="build/gpu-check.md")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU: tiny shapes, whose figures mean nothing")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="build/wheels, for those of `make gpu-wheels`")
    options = parser.parse_args()
    report, deadline, outcomes = ROOT / options.report, time.monotonic() + LIMIT, []
    report.parent.mkdir(parents=True, exist_ok=True)
    names = list(parts("", options.rehearse))
    if unknown := [one for one in options.only or () if not any(name.startswith(one) for name in names)]:
        parser.error(f"no part starts with {unknown[0]}; the parts are {', '.join(names)}")
    if options.wheels and not any((ROOT / options.wheels).glob("*.whl")):
        parser.error(f"{ROOT / options.wheels} has no wheels; make gpu-wheels gathers them")
    with tempfile.TemporaryDirectory() as work, report.open("w") as file:

        def report_line(line):
            for stream in file, sys.stdout:
                print(line.rstrip(), file=stream, flush=True)

        if options.wheels:
            wheels.unpack(ROOT / options.wheels, Path(work, "packages"))
        env = environment(Path(work), options.rehearse)
        report_line("# GPU check" + ": a rehearsal on the CPU, whose figures mean nothing" * options.rehearse)
        for name, (command, seconds) in parts(work, options.rehearse).items():
            if name != "card" and not (name.startswith(tuple(options.only)) if options.only else seconds):
                continue
            start = time.monotonic()
            left = None if options.rehearse else min(deadline - start, LIMIT if options.only else seconds)
            report_line(f"\n## {name}\n\n```")
            outcome = run(command, left, env, report_line) if left is None or left > 5 else "NO TIME LEFT"
            report_line(f"```\n\n{outcome}, {time.monotonic() - start:.0f} s")
            outcomes.append(outcome)
            if outcomes[0] != "done":
                break
    print(f"\nThe report is in {report}")
    return set(outcomes) != {"done"}


if __name__ == "__main__":
    sys.exit(main())
