"""A download's progress bar."""

from collections.abc import Callable
from multiprocessing.pool import MapResult

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn


def wait(download: "MapResult[None]", total: int, received: Callable[[], int], show: bool) -> None:
    """Raises what the download did. The bar counts bytes, and is shown only on a terminal."""
    console = Console(stderr=True)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not (show and console.is_terminal)) as bar:
        task = bar.add_task("", total=total, completed=received())
        while not download.ready():
            download.wait(0.1)
            bar.update(task, completed=received())
    download.get()
