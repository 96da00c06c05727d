"""Runs the checks, and shows what they find."""

from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.table import Table

from tokenloom_cli.serve import devices
from tokenloom_cli.serve.plan import read_model
from tokenloom_cli.verify import generation, pooling
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Settings


def verify(settings: Settings, text_file: Path | None, unquantized: str | None) -> bool:
    """`settings.shards` is the most shards to try."""
    if count := devices.find(settings).count:
        settings = replace(settings, num_shard=min(settings.shards, count))
    snapshot, model = read_model(replace(settings, num_shard=1))
    if not model.text.pooling:
        checks = generation.checks_of(settings, snapshot.path, model, text_file, unquantized)
    elif text_file or unquantized:
        raise FatalError("--text and --unquantized measure perplexity, which a model that generates nothing lacks")
    else:
        checks = pooling.checks_of(settings, snapshot.path, model)
    table = Table("Check", "Found", "Allowed", "Result")
    for check in checks:
        table.add_row(
            check.name, check.found, check.allowed, {True: "pass", False: "[red]MISS", None: ""}[check.passed]
        )
    Console().print(table)
    return all(check.passed is not False for check in checks)
