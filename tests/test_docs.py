"""The docs say what the product does."""

import re
import subprocess
import sys
from pathlib import Path

import typer.main
from tokenloom_launcher import app

ROOT = Path(__file__).parents[1]


def test_the_readmes_python_example_streams_a_reply(smol):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    command = [sys.executable, "-c", example.replace("127.0.0.1:50051", smol.address)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.startswith(" Paris")


def test_the_flags_page_lists_every_flag_and_variable_and_no_other():
    page = (ROOT / "docs/flags.md").read_text()
    options = [option for command in typer.main.get_command(app).commands.values() for option in command.params]
    flags = {name for option in options for name in option.opts + option.secondary_opts if name.startswith("--")}
    assert set(re.findall(r"`(--[a-z-]+)`", page)) == flags
    assert [option.envvar for option in options if option.envvar and f"`{option.envvar}`" not in page] == []
