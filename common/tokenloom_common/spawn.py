"""How the launcher starts a child: `python -m tokenloom_common.spawn MODULE FD`."""

import gc
import importlib
import os
import sys
from multiprocessing.connection import Connection
from typing import NoReturn

from loguru import logger

from tokenloom_common import logs
from tokenloom_common.child import Launcher
from tokenloom_common.errors import FatalError, OutOfMemoryError, one_line


def run(module: str, fd: int) -> NoReturn:
    """Run the module's `main`, and hand any failure to the launcher, which reports only the first."""
    launcher = Launcher(Connection(fd))
    name = launcher.greeting.name
    logs.configure(name, launcher.greeting.json_output)
    # Sockets are then named by relative paths, which stay under the kernel's limit of 107 bytes.
    os.chdir(launcher.greeting.folder)
    try:
        # Importing torch makes a great many objects and no garbage. Collecting meanwhile costs a fifth of the time.
        gc.disable()
        main = importlib.import_module(module).main
        gc.freeze()
        gc.enable()
        main(launcher)
    except FatalError as error:
        launcher.send(error)
    except MemoryError:
        remedy = "lower --max-batch-total-tokens or use a smaller model"
        launcher.send(OutOfMemoryError(f"{name} ran out of memory; {remedy}"))
    except Exception as error:
        logger.exception("Unexpected error")
        launcher.send(FatalError(f"{name} failed: {one_line(error)}"))
    else:
        os._exit(0)
    # Without waiting for gRPC's or gloo's threads, which may be blocked on a peer.
    os._exit(1)


if __name__ == "__main__":
    run(sys.argv[1], int(sys.argv[2]))
