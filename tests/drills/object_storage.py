"""Real weights from a real S3 server on loopback, through cut connections, kills, a change and an outage.

The server's program, `weed` or `rclone`, must be on the PATH. conda-forge has both.
"""

import argparse
import contextlib
import filecmp
import json
import os
import socket
import socketserver
import struct
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from fake_store import BUCKET, KEY_ID, SECRET, environment
from servers import LAUNCHER, SMOL, Server, bits, eventually, free_port, free_ports, launcher
from tokenloom_cli.hub.snapshots import resolve

PREFIX, WEIGHTS = "runs/lr=3e-4 é+1", "model.safetensors"
URL = f"s3://{BUCKET}/{PREFIX}"
CUT_BYTES = 5_000_000


class Relay(socketserver.ThreadingTCPServer):
    """Passes TCP on to the store, counts the replies' bytes, and can reset, slow or hold connections."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.lock = port, threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self, cut_after=float("inf"), hold_at=float("inf"), rate=None):
        self.cut_after, self.hold_at, self.rate, self.sent, self.cuts = cut_after, hold_at, rate, 0, 0


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, sent = self.server, 0
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", relay.port)) as store:
            threading.Thread(target=self._pass_requests, args=[store], daemon=True).start()
            while chunk := store.recv(65536):
                eventually(lambda: relay.sent < relay.hold_at)
                self.request.sendall(chunk)
                sent += len(chunk)
                with relay.lock:
                    if rate := relay.rate:
                        time.sleep(len(chunk) / rate)
                    relay.sent += len(chunk)
                    relay.cuts += sent >= relay.cut_after
                if sent >= relay.cut_after:
                    self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    self.request.shutdown(socket.SHUT_RD)  # Wakes the other thread, which holds the socket open.
                    self.request.close()
                    return

    def _pass_requests(self, store):
        with contextlib.suppress(OSError):
            while chunk := self.request.recv(65536):
                store.sendall(chunk)
            store.shutdown(socket.SHUT_WR)


def seaweedfs(folder):
    ports = free_ports(8)
    keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
    identity = {"name": "drill", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    flags = [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    flags += ["-volume.max=32", "-master.volumeSizeLimitMB=256", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    return ["weed", "server", "-s3", *flags], ports[0]


def rclone(folder):
    port = free_port()
    return ["rclone", "serve", "s3", folder, f"--addr=127.0.0.1:{port}", f"--auth-key={KEY_ID},{SECRET}"], port


def upload(s3, name, content):
    """In parts, as the usual tools do."""
    where = {"Bucket": BUCKET, "Key": f"{PREFIX}/{name}"}
    if len(content) < 50_000_000:
        s3.put_object(**where, Body=content)
        return
    where["UploadId"], parts = s3.create_multipart_upload(**where)["UploadId"], []
    for number, start in enumerate(range(0, len(content), 50_000_000), 1):
        reply = s3.upload_part(**where, PartNumber=number, Body=content[start : start + 50_000_000])
        parts.append({"PartNumber": number, "ETag": reply["ETag"]})
    s3.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})


def fill(port, original):
    config = Config(request_checksum_calculation="when_required")
    s3 = botocore.session.get_session().create_client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=config)

    def has_a_bucket():
        with contextlib.suppress(BotoCoreError, ClientError):
            return s3.create_bucket(Bucket=BUCKET)

    eventually(has_a_bucket)
    for path in filter(Path.is_file, original.iterdir()):
        upload(s3, path.name, path.read_bytes())
    return s3


def reply_of(model, env=None):
    with Server(model, env=env) as server:
        reply = server.generate("The capital of France is", max_new_tokens=32, logprobs=True)
        return (bits(reply), reply.details.fingerprint), server


def download(cache):
    command = [LAUNCHER, "download-weights", URL]
    return subprocess.Popen(command, env=os.environ | {"HF_HUB_CACHE": str(cache)}, stderr=subprocess.PIPE, text=True)


def finish(process):
    log = process.communicate()[1]
    assert process.returncode == 0, log
    return log


def weights_in(cache):
    (path,) = cache.glob(f"*/snapshots/*/{WEIGHTS}")
    return path


def drill(store, relay, s3, original, work):
    expected, _ = reply_of(original)
    size = (original / WEIGHTS).stat().st_size

    def report(what):
        print(f"{what}: {relay.sent / 1e6:,.0f} MB sent for {size / 1e6:,.0f} MB of weights", flush=True)

    relay.reset(cut_after=CUT_BYTES)
    served = {"HF_HUB_CACHE": str(work / "served")}
    assert reply_of(URL, served)[0] == expected
    assert relay.cuts >= size // CUT_BYTES // 2
    report(f"The folder's bits and fingerprint through {relay.cuts} cut connections")

    relay.reset(rate=size / 20)
    for kills in range(1, 4):
        with download(work / "killed") as process:
            eventually(lambda kills=kills: relay.sent >= kills * size / 3.5)
            process.kill()
    relay.rate = None
    finish(download(work / "killed"))
    assert filecmp.cmp(weights_in(work / "killed"), original / WEIGHTS, shallow=False)
    assert relay.sent < 1.6 * size  # Starting afresh would take over 1.85 times the size.
    report("Killed three times")

    relay.reset()
    for process in [download(work / "shared") for _ in range(3)]:
        finish(process)
    assert filecmp.cmp(weights_in(work / "shared"), original / WEIGHTS, shallow=False)
    assert relay.sent < 1.05 * size
    report("Three processes with one cache")

    relay.reset(cut_after=CUT_BYTES, hold_at=size / 4)
    process = download(work / "changed")
    eventually(lambda: relay.sent >= relay.hold_at)
    old = (original / WEIGHTS).read_bytes()
    new = old[:1_000_000] + old[:999_999:-1]
    upload(s3, WEIGHTS, new)
    relay.hold_at = float("inf")
    assert "changed during the download" in finish(process)
    assert weights_in(work / "changed").read_bytes() == new
    report("Replaced during the download")

    wrong = {"HF_HUB_CACHE": str(work / "empty"), "AWS_SECRET_ACCESS_KEY": "oops"}
    refused = launcher("download-weights", URL, "--log-level", "debug", env=wrong)
    assert refused.returncode == 1
    assert "oops" not in refused.stderr
    assert KEY_ID not in refused.stderr
    print("With a wrong key:", refused.stderr.strip())

    store.kill()
    reply, server = reply_of(URL, served)
    assert reply == expected
    print("With the store down:", server.log("Using")["message"])


def main(kind):
    original = resolve(SMOL, None, update=False, show_progress=True).path
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "store").mkdir()
        command, port = {"seaweedfs": seaweedfs, "rclone": rclone}[kind](work / "store")
        relay = Relay(port)
        os.environ |= environment(f"http://127.0.0.1:{relay.server_address[1]}")
        del os.environ["AWS_SESSION_TOKEN"]
        with subprocess.Popen(command, cwd=work, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as store:
            try:
                drill(store, relay, fill(port, original), original, work)
            finally:
                store.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", choices=["seaweedfs", "rclone"])
    main(parser.parse_args().server)
