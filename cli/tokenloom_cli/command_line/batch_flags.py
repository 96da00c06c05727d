"""Which of `launcher batch`'s flags go together."""

import typer

from tokenloom_cli.command_line.options import source_of
from tokenloom_common.settings import GROUPS

# No one else calls the batch's own server, so it has no flags for ports, keys or Admin.
_OWN_SERVER = [
    *(name for name in GROUPS["Model"] if not name.startswith("runtime_")),
    *GROUPS["Limits"],
    *GROUPS["Hardware"],
    *("image_hosts", "startup_timeout", "step_timeout", "max_restarts"),
]
SETTINGS = [*_OWN_SERVER, "log_level", "json_output"]


def servers_of(
    context: typer.Context, urls: tuple[str, ...], model: str | None, model_id: str
) -> tuple[tuple[str, ...], str]:
    """The replicas, or else the model to start. What is typed wins over a variable or the config file."""
    typed = [name for name in _OWN_SERVER if source_of(context, name) == "COMMANDLINE"]
    if model and "model_id" in typed and model != model_id:
        context.fail("give --model or --model-id, not both")
    if urls and (source_of(context, "url") == "COMMANDLINE" or not (model or "model_id" in typed)):
        if model or typed:
            flag = "--model" if model else "--" + typed[0].replace("_", "-")
            context.fail(f"{flag} is for a server that the batch starts, and cannot change the replicas at --url")
        return urls, ""
    if not (model or model_id):
        context.fail("name a model to start with --model, or running replicas with --url")
    return (), model or model_id


def part_of(context: typer.Context, part: int | None, parts: int | None) -> tuple[int, int]:
    """Kubernetes tells a pod its index, but not how many there are."""
    from_job = source_of(context, "part") == "ENVIRONMENT"
    name = "JOB_COMPLETION_INDEX" if from_job else "--part"
    if part is None:
        if parts not in (None, 1):
            context.fail("--parts needs --part, or the JOB_COMPLETION_INDEX of an indexed Job")
        return 0, 1
    if parts is None:
        context.fail(f"{name} is set, so give the number of parts as --parts; with --parts 1, all rows are done")
    if from_job and parts == 1:  # Each pod has a file of its own.
        return 0, 1
    if part >= parts:
        context.fail(f"{name} is {part}, but counts from 0 and must be below --parts, which is {parts}")
    return part, parts
