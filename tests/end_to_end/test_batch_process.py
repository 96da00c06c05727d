"""`launcher batch` with a server of its own, through kills."""

import signal
import subprocess

import psutil

import batches
from servers import LAUNCHER, PATIENCE, eventually, is_alive, launcher, role


def test_a_batch_outlives_its_shard_stops_on_sigterm_and_goes_on(tiny, tiny_folder, tmp_path):
    rows = list(batches.sampled_rows(5000))  # Far more than it gets to.
    source, out = batches.write(tmp_path / "in", rows), tmp_path / "out"
    command = [LAUNCHER, "batch", source, out, "--model", tiny_folder, "--concurrency", "1", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: batches.count_lines(out) or process.poll() is not None)
            children = psutil.Process(process.pid).children(recursive=True)
            shard = next(one for one in children if (role(one) or "").startswith("shard"))
            shard.kill()
            eventually(lambda: not is_alive(shard))
            before = batches.count_lines(out)
            eventually(lambda: batches.count_lines(out) > before + 1)
            process.send_signal(signal.SIGTERM)
            log = process.communicate(timeout=PATIENCE)[1]
        finally:
            process.kill()
    assert (process.returncode, "stopped by SIGTERM" in log, "Traceback" in log) == (1, True, False), log
    assert not any(map(is_alive, children))

    done = batches.results(out)
    rest = [one for one in rows if one["custom_id"] not in done][:10]
    batches.write(source, [one for one in rows if one["custom_id"] in done] + rest)
    for path in out, tmp_path / "unbroken":
        result = launcher("batch", source, path, "--url", tiny.url)
        assert (result.returncode, f"of {len(done) + 10:,} rows done" in result.stderr) == (0, True), result.stderr
    assert batches.results(out) == batches.results(tmp_path / "unbroken")
