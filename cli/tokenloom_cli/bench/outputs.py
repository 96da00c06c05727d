"""Where the results go."""

import importlib
import json
import os
from dataclasses import asdict
from pathlib import Path

from tokenloom_cli.bench import table
from tokenloom_cli.bench.options import Options
from tokenloom_cli.bench.results import Report
from tokenloom_common.errors import FatalError, one_line

_STDOUT = Path("-")


def check(options: Options) -> None:
    """Before the load, so that no measurement is lost to a slip."""
    files = [os.path.realpath(path) for path in (options.prompts, options.json, options.plot) if path]
    if len(set(files)) < len(files):
        raise FatalError("--prompts, --json and --plot must name different files")
    if options.json and options.json != _STDOUT:
        _check_writable("--json", options.json)
    if options.plot:
        if options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise FatalError(f"--plot must end in .png, .svg or .pdf, but is {options.plot}")
        _check_writable("--plot", options.plot)
        try:
            importlib.import_module("tokenloom_cli.bench.plot")
        except ImportError as error:
            raise FatalError(f"--plot needs matplotlib ({one_line(error)}); run: pip install matplotlib") from None


def write(report: Report, options: Options) -> None:
    table.show(report, stderr=options.json == _STDOUT)
    text = json.dumps(asdict(report), indent=2)
    if options.json == _STDOUT:
        print(text)
    elif options.json:
        options.json.write_text(text + "\n")
    if options.plot:
        from tokenloom_cli.bench.plot import draw

        draw(report, options.plot)


def _check_writable(flag: str, path: Path) -> None:
    existed = os.path.lexists(path)
    try:
        path.open("a").close()  # Appending keeps the old results until there are new ones.
    except OSError as error:
        raise FatalError(f"cannot write {path} ({flag}): {error.strerror}") from None
    if not existed:
        path.unlink()
