"""Tokenloom's command line."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from loguru import logger

from tokenloom_cli.command_line import batch_flags, options, tgi_flags
from tokenloom_common import VERSION, logs
from tokenloom_common.errors import FatalError
from tokenloom_common.flags import LARGEST, listed, stop_strings
from tokenloom_common.settings import FLAGS, LogLevel, Settings

app = typer.Typer(
    help="Tokenloom, a language-model server.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Its tables cut long flag names short.
)


@contextmanager
def _command(json_output: bool = False, log_level: LogLevel = LogLevel.info, **_: Any) -> Iterator[None]:
    """Each command imports its module inside this, so that no command waits for another's libraries."""
    logs.configure("launcher", json_output, log_level)
    try:
        yield
    except (FatalError, OSError) as error:
        logger.error(str(error))
        raise typer.Exit(1) from None
    finally:
        gc.freeze()  # Otherwise the interpreter's exit searches all that transformers imported for garbage.


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tokenloom {VERSION}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")]
_MODEL_HELP = "A Hub id, a folder, a GGUF file, REPO:QUANT, or an s3:// or gs:// URL."
ModelArgument = Annotated[str, typer.Argument(envvar="MODEL_ID", metavar="MODEL", help=_MODEL_HELP)]
Config = Annotated[
    Path | None,
    typer.Option(
        envvar="TOKENLOOM_CONFIG",
        callback=options.read_config,
        is_eager=True,
        metavar="FILE",
        help="A YAML file of flags, with lines such as `num-shard: 2`. Flags and variables win over it.",
    ),
]


@app.callback()
def _before_any_command(version: Version = False) -> None:
    options.drop_service_links()


@app.command(cls=options.ServeCommand)
@options.with_settings(FLAGS, tgi=True)
def serve(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=_MODEL_HELP)] = None,
    config: Config = None,
    version: Version = False,
    **flags: Any,
) -> None:
    """Serve a model over gRPC and HTTP."""
    if model and options.source_of(context, "model_id") == "COMMANDLINE" and model != flags["model_id"]:
        context.fail(f"--model-id is {flags['model_id']!r}, and the argument {model!r} would be a second model")
    if not (model := model or flags["model_id"]):
        context.fail("name a model, as in: launcher serve HuggingFaceTB/SmolLM2-135M-Instruct")
    with _command(**flags):
        tgi_flags.apply(flags)
        settings = options.read_settings(context, flags | {"model_id": model})
        from tokenloom_cli.serve.command import serve

        serve(settings)


@app.command()
@options.with_settings(["revision", "json_output", "log_level"])
def download_weights(model_id: ModelArgument, **flags: Any) -> None:
    """Fetch a model's safetensors, config and tokenizer. Weights that exist only as .bin files are converted."""
    with _command(**flags):
        from tokenloom_cli.hub.snapshots import download_weights

        download_weights(model_id, flags["revision"], show_progress=not flags["json_output"])


@app.command()
@options.with_settings(
    [
        "revision",
        "dtype",
        "quantize",
        "kv_cache_dtype",
        "device",
        "kernel_path",
        "backend",
        "trust_remote_code",
        "log_level",
    ]
)
def verify(
    context: typer.Context,
    model_id: ModelArgument,
    max_shards: Annotated[int, typer.Option(help="Compare every shard count up to this.", min=1, max=256)] = 3,
    text: Annotated[Path | None, typer.Option(help="Measure perplexity on this file.", metavar="FILE")] = None,
    unquantized: Annotated[
        str | None, typer.Option(help="The model that a quantized checkpoint was made from.", metavar="MODEL")
    ] = None,
    **flags: Any,
) -> None:
    """Compare a served model with transformers, and check that its output is exact."""
    with _command(**flags):
        from tokenloom_cli.verify.command import verify

        settings = replace(options.read_settings(context, flags), model_id=model_id, num_shard=max_shards)
        if not verify(settings, text, unquantized):
            raise FatalError(f"{model_id} missed a check")


def _text(variable: str, metavar: str, help: str) -> Any:
    return typer.Option(envvar=variable, help=help, metavar=metavar)


Address = Annotated[str, typer.Option(envvar="TOKENLOOM_ADDRESS", help="The server's gRPC address.")]
ApiKey = Annotated[str | None, _text("TOKENLOOM_API_KEY", "KEY", "The key to show the server.")]
TlsCa = Annotated[Path | None, _text("TOKENLOOM_TLS_CA", "FILE", "Turns TLS on, and trusts this authority.")]
TlsIdentity = Annotated[Path | None, _text("TOKENLOOM_TLS_IDENTITY", "FILE", "A key and certificate, for mutual TLS.")]
Model = Annotated[str | None, typer.Option(help="An adapter's name.", show_default="the served model")]
Temperature = Annotated[float | None, typer.Option(help="Sample at this temperature.", show_default="greedy")]
TopK = Annotated[int | None, typer.Option(help="Sample from the k likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample from this much of the probability.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.", min=0, max=2**64 - 1)]
_ADDRESS = f"{Settings.hostname}:{Settings.grpc_port}"


@app.command()
def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    address: Address = _ADDRESS,
    model: Model = None,
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 128,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="End at this text. Repeatable.")] = None,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    tls_identity: TlsIdentity = None,
) -> None:
    """Stream a reply from a running server."""
    fields = locals().copy()
    with _command():
        from tokenloom_cli.terminal import generate

        fields["stop"] = stop_strings("--stop", stop or [])
        generate(**fields)


@app.command()
def chat(
    address: Address = _ADDRESS,
    model: Model = None,
    system: Annotated[str | None, typer.Option(help="A system message.", metavar="TEXT")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The most tokens in a reply.", show_default="the rest of the context")
    ] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    tls_identity: TlsIdentity = None,
) -> None:
    """Chat with a running server."""
    fields = locals().copy()
    with _command():
        from tokenloom_cli.terminal import chat

        chat(**fields)


@app.command()
def bench(
    context: typer.Context,
    address: Address = _ADDRESS,
    url: Annotated[
        str | None, typer.Option(help="An OpenAI-compatible server, in place of --address.", metavar="URL")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A model's or an adapter's name.", metavar="NAME", show_default="the server's")
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help="Out of single, batch, long, prefix, chat, copy, image, embed, query, rerank and classify.",
            metavar="NAME,...",
            show_default="by the model's task",
        ),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="Your own prompts: one a line, or JSON Lines.", metavar="FILE")
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(help="For those of them with no max_tokens.", min=1, max=LARGEST, metavar="N", show_default="128"),
    ] = None,
    concurrency: Annotated[
        list[str] | None,
        typer.Option(
            help="Clients that each wait for a reply. Several make a sweep.",
            metavar="N,...",
            show_default="the workload's",
        ),
    ] = None,
    rate: Annotated[
        list[str] | None,
        typer.Option(help="Or Poisson arrivals, in requests a second. Several make a sweep.", metavar="RATE,..."),
    ] = None,
    requests: Annotated[
        int | None, typer.Option(help="Requests in a run.", min=1, metavar="N", show_default="the workload's")
    ] = None,
    runs: Annotated[int, typer.Option(help="Measure this often, and report the median run.", min=1, metavar="N")] = 1,
    seed: Annotated[
        int | None, typer.Option(help="Makes the random prompts repeatable.", min=0, metavar="N", show_default="new")
    ] = None,
    vocab_size: Annotated[
        int | None, typer.Option(help="Keeps random token ids below this.", min=1, metavar="N", show_default="asked")
    ] = None,
    timeout: Annotated[
        float, typer.Option(help="A longer request fails.", min=0.001, max=LARGEST // 1000, metavar="SECONDS")
    ] = 600,
    json: Annotated[
        Path | None, typer.Option(help="Write the results as JSON; - is standard output.", metavar="FILE")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw them, as .png, .svg or .pdf.", metavar="FILE")] = None,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    tls_identity: TlsIdentity = None,
) -> None:
    """Put load on a running server, and report its throughput and latency.

    A server at --url is shown only the --api-key and --tls-identity on the command line, and never their variables.
    """
    flags = locals().copy()
    del flags["context"]
    if url is not None:  # The variables hold the secrets for your own server, and --url may be anyone's.
        for name in "api_key", "tls_identity":
            if options.source_of(context, name) != "COMMANDLINE":
                flags[name] = None
    with _command():
        from tokenloom_cli.bench.command import bench
        from tokenloom_cli.bench.options import Options

        bench(Options(**flags))


@app.command(cls=options.ServeCommand)
@options.with_settings(batch_flags.SETTINGS)
def batch(
    context: typer.Context,
    input: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="Requests, in OpenAI's batch format.")],
    output: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Their results. Replies in it are kept.")],
    own_model: Annotated[
        str | None, typer.Option("--model", help="Start a server of this model, as serve does.", metavar="MODEL")
    ] = None,
    url: Annotated[
        list[str] | None,
        typer.Option(envvar="TOKENLOOM_URL", help="Or use these running replicas. Repeatable.", metavar="URL,..."),
    ] = None,
    parts: Annotated[
        int | None, typer.Option(help="Cut the rows into this many parts.", min=1, metavar="N", show_default="1")
    ] = None,
    part: Annotated[
        int | None, typer.Option(envvar="JOB_COMPLETION_INDEX", help="The part to do, from 0.", min=0, metavar="N")
    ] = None,
    seed: Annotated[int, typer.Option(help="With its custom_id, seeds a row that has no seed.", metavar="N")] = 0,
    priority: Annotated[
        int, typer.Option(help="For rows that have none. Lower goes first.", min=-LARGEST, max=LARGEST, metavar="N")
    ] = 1000,
    concurrency: Annotated[
        int | None,
        typer.Option(
            help="The most rows open at each server.",
            min=1,
            metavar="N",
            show_default="its queue slots, or half of a replica's",
        ),
    ] = None,
    mix_fingerprints: Annotated[
        bool, typer.Option("--mix-fingerprints", help="Keep replies whose fingerprints differ.")
    ] = False,
    wait: Annotated[
        float, typer.Option(help="Stop when no server has been available for so long.", min=0, metavar="SECONDS")
    ] = 600,
    timeout: Annotated[
        float, typer.Option(help="A slower row is sent again.", min=0.001, max=LARGEST // 1000, metavar="SECONDS")
    ] = 3600,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    tls_identity: TlsIdentity = None,
    config: Config = None,
    **flags: Any,
) -> None:
    """Answer a file of requests. After any interruption, the same command goes on where it stopped."""
    given = locals().copy()
    given["part"], given["parts"] = batch_flags.part_of(context, part, parts)
    given["url"], model = batch_flags.servers_of(context, listed(url or []), own_model, flags["model_id"])
    with _command(**flags):
        from tokenloom_cli.batch.command import batch
        from tokenloom_cli.batch.options import Options

        settings = options.read_settings(context, flags | {"model_id": model})
        batch(Options(**{name: given[name] for name in Options.__annotations__}), settings)


if __name__ == "__main__":
    app()
