"""One log format for every process."""

import json
import logging
import sys
import traceback
from typing import TYPE_CHECKING

from loguru import logger

if TYPE_CHECKING:
    from loguru import Message

_TEXT = "<dim>{time:YYYY-MM-DD HH:mm:ss.SSS}</dim> <level>{level: <7}</level> <cyan>{extra[process]}</cyan> {message}"


def configure(process: str, json_output: bool) -> None:
    """Send this process's logs, and its libraries' warnings, to standard error."""
    logger.remove()
    logger.configure(extra={"process": process})
    if json_output:
        logger.add(_write_json, level="INFO")
    else:
        # `diagnose` would print local variables, and so prompts, beside a traceback.
        logger.add(sys.stderr, level="INFO", format=_TEXT, diagnose=False, backtrace=False)
    logging.basicConfig(handlers=[_Forward()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def _write_json(message: "Message") -> None:
    record = message.record
    line = {"time": record["time"].isoformat(), "level": record["level"].name, "message": record["message"]}
    if record["exception"]:
        line["exception"] = "".join(traceback.format_exception(record["exception"].value))
    sys.stderr.write(json.dumps(line | record["extra"]) + "\n")


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger.opt(exception=record.exc_info).log(record.levelname, record.getMessage())
