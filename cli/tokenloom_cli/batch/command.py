"""From the flags to a finished output file."""

import asyncio
import secrets
import signal
import sqlite3
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

import aiohttp
import uvloop
from loguru import logger

from tokenloom_cli import http_client
from tokenloom_cli.batch.dispatcher import Dispatcher
from tokenloom_cli.batch.index import Index
from tokenloom_cli.batch.input_file import InputFile
from tokenloom_cli.batch.job import Job
from tokenloom_cli.batch.options import Options
from tokenloom_cli.batch.output_file import OutputFile
from tokenloom_cli.batch.replica import Replica
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import LogLevel, Settings

if TYPE_CHECKING:
    from tokenloom_cli.serve.supervisor import Supervisor

_REPORT_SECONDS = 10
_IDLE_SECONDS = 2  # Less than the server keeps a connection, so that none is reused just as it closes.


def batch(options: Options, settings: Settings) -> None:
    """`settings` are for a server of its own, which it starts if `options` name no replica."""
    urls = list(dict.fromkeys(map(http_client.root_of, options.url)))
    try:
        with ExitStack() as files:
            job = _open(options, files)
            if job.positions and urls:
                _run(job, urls, options)
            elif job.positions:
                _run_on_own_server(job, options, settings)
            job.finish()
    except sqlite3.OperationalError as error:
        raise FatalError(f"cannot keep the index of the rows in a temporary file (see TMPDIR): {error}") from None


def _open(options: Options, files: ExitStack) -> Job:
    source = files.enter_context(closing(InputFile(options.input, options.seed)))
    if options.output.exists() and options.output.samefile(options.input):
        raise FatalError("the input and the output must be different files")
    index = files.enter_context(closing(Index()))
    logger.info(f"Reading {options.input}")
    rows = index.read(source, options.part, options.parts)
    return Job(options, source, files.enter_context(closing(OutputFile(options.output))), index, rows)


def _run_on_own_server(job: Job, options: Options, settings: Settings) -> None:
    from tokenloom_cli.serve.command import started

    key = secrets.token_hex()  # Keeps the machine's other users out.
    level = LogLevel.warning if settings.log_level is LogLevel.info else settings.log_level  # No line for each row.
    with started(replace(settings, port=0, grpc_port=0, api_key=key, log_level=level)) as running:
        assert running.bound
        own = replace(options, api_key=key, tls_ca=None, tls_identity=None)
        _run(job, [f"http://{running.bound.http_address}"], own, running.supervisor)


def _run(job: Job, urls: list[str], options: Options, supervisor: "Supervisor | None" = None) -> None:
    try:
        uvloop.run(_send_all(job, urls, options, supervisor))
    except ExceptionGroup as group:
        first: Exception = group
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        if not isinstance(first, FatalError | OSError | sqlite3.OperationalError):
            raise
        if job.progress.replies:
            logger.info(f"{options.output} keeps {job.progress.replies:,} replies, and a later run goes on from them")
        raise first from None


async def _send_all(job: Job, urls: list[str], options: Options, supervisor: "Supervisor | None") -> None:
    headers, tls = http_client.authorization(options.api_key), http_client.tls(options.tls_ca, options.tls_identity)
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=tls)
    async with (
        aiohttp.ClientSession(connector=connector, headers=headers, cookie_jar=aiohttp.DummyCookieJar()) as session,
        asyncio.TaskGroup() as tasks,
    ):
        beside = [_fail_on_signal(), _report(job), *([_supervise(supervisor)] if supervisor else [])]
        running = list(map(tasks.create_task, beside))
        logger.info(f"Sending {len(job.positions):,} rows")
        job.progress.start()
        await Dispatcher(job, [Replica(session, url, options.timeout) for url in urls], options).run()
        for task in running:
            task.cancel()


async def _fail_on_signal() -> None:
    """A Job must not take a batch that was stopped for one that is complete."""
    loop, received = asyncio.get_running_loop(), asyncio.Queue[signal.Signals]()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in handlers:
        loop.add_signal_handler(number, received.put_nowait, number)
    try:
        raise FatalError(f"the batch was stopped by {(await received.get()).name}")
    finally:
        for number, handler in handlers.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)


async def _report(job: Job) -> None:
    while True:
        await asyncio.sleep(_REPORT_SECONDS)
        await asyncio.to_thread(job.output.sync)
        job.progress.log()


async def _supervise(supervisor: "Supervisor") -> None:
    """Restarts the shards when they die, and raises when the server cannot go on."""
    done = threading.Event()

    def watch() -> None:
        try:
            supervisor.watch(until=done.is_set)
        except SystemExit:
            raise FatalError("the router was stopped") from None

    try:
        await asyncio.to_thread(watch)
    finally:
        done.set()
