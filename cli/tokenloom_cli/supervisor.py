"""Starts the router and the shards, watches them, and stops them all when one fails or the launcher ends."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import NoReturn, TypeVar

from tokenloom_common.child import Greeting
from tokenloom_common.errors import FatalError

T = TypeVar("T")

_STOP_SECONDS = 3
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",  # Every rank is on this host, and nothing else should reach them.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "GRPC_VERBOSITY": "NONE",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class Child:
    def __init__(self, module: str, greeting: Greeting, fds: Sequence[int]) -> None:
        self.name = greeting.name
        self.link, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenloom_common.spawn", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *fds],
                env=os.environ | _ENVIRONMENT,
                process_group=0,  # Ctrl-C reaches the launcher alone, which then stops the rest in order.
            )
        self.send(greeting)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # It has ended, and the next `receive` says why.
            self.link.send(message)

    def receive(self) -> object:
        try:
            message = self.link.recv()
        except (EOFError, OSError):
            status = self.process.wait()
            if status >= 0:
                raise FatalError(f"{self.name} exited with status {status}") from None
            hint = "; the system may be out of memory" if -status == signal.SIGKILL else ""
            raise FatalError(f"{self.name} was ended by {signal.Signals(-status).name}{hint}") from None
        if isinstance(message, FatalError):
            raise message
        return message

    def stop(self) -> None:
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)  # A stopped process would leave SIGTERM pending.
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class Supervisor:
    def __init__(self, folder: Path, json_output: bool, startup_timeout: float) -> None:
        self.folder = folder
        self._json_output = json_output
        self._startup_timeout = startup_timeout
        self.children: list[Child] = []

    def start(self, name: str, module: str, fds: Sequence[int] = ()) -> Child:
        self.children.append(Child(module, Greeting(name, self.folder, self._json_output), fds))
        return self.children[-1]

    def ask(self, questions: Mapping[Child, object], answer: type[T]) -> list[T]:
        """One start-up phase: send each child its message, and wait for all to answer."""
        answers: dict[Child, T] = {}

        def give_up(*_: object) -> NoReturn:
            late = ", ".join(child.name for child in questions if child not in answers)
            raise FatalError(f"{late} did not start within {self._startup_timeout:g} s; see --startup-timeout")

        # An alarm, because sending a large message to a child that is stuck blocks too.
        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, self._startup_timeout)
        try:
            for child, question in questions.items():
                child.send(question)
            while len(answers) < len(questions):
                child, message = self._next_message()
                assert isinstance(message, answer)
                answers[child] = message
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return [answers[child] for child in questions]

    def watch(self, handle: Callable[[object, Callable[[object], None]], None]) -> NoReturn:
        """Until a child fails, pass each message to `handle`, with a way to reply."""
        while True:
            child, message = self._next_message()
            handle(message, child.send)

    def _next_message(self) -> tuple[Child, object]:
        ready = wait([child.link for child in self.children])
        # Shards first: when one dies, the router's complaint is only the effect.
        child = next(child for child in reversed(self.children) if child.link in ready)
        return child, child.receive()


@contextlib.contextmanager
def supervise(json_output: bool, startup_timeout: float, signal_status: int) -> Iterator[Supervisor]:
    """If the launcher is killed outright, the children see their links close and end by themselves."""
    endings = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    for number in endings:
        if number != signal.SIGHUP or endings[number] != signal.SIG_IGN:  # nohup ignores it on purpose.
            signal.signal(number, lambda *_: sys.exit(signal_status))
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as folder:
        supervisor = Supervisor(Path(folder).absolute(), json_output, startup_timeout)
        try:
            yield supervisor
        finally:
            for number in endings:
                signal.signal(number, signal.SIG_IGN)
            for child in supervisor.children:  # The router first, so that it tells its callers.
                child.stop()
    for number, handler in endings.items():
        signal.signal(number, handler)
