"""How far a run is, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from loguru import logger
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields what to call when a request ends."""
    console = Console(stderr=True)
    if not console.is_interactive:
        logger.info(f"{title}: sending {total} request{'s' * (total != 1)}")
        yield lambda: None
        return
    columns = title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # Drawn seldom, because drawing takes the server's cores and delays the reading of tokens.
    with Progress(*columns, console=console, transient=True, refresh_per_second=1) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.advance(task)
