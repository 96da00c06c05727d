"""Makes a command's options from the declared settings, and the settings from what was given."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from tokenloom_cli.command_line import tgi_flags, vllm_flags
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import FLAGS, GROUPS, Settings

Command = TypeVar("Command", bound=Callable[..., None])

_FIELDS = {one.name: one for one in fields(Settings)}


def with_settings(names: Iterable[str], tgi: bool = False) -> Callable[[Command], Command]:
    """Turns a command's last parameter, `**flags`, into these settings' options, and TGI's others."""

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[:-1]
        added = [*map(_parameter, names), *(tgi_flags.parameters() if tgi else ())]
        vars(command)["__signature__"] = inspect.Signature([*own, *added])
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    flag, kind, default = FLAGS[name], _FIELDS[name].type, _FIELDS[name].default
    spelt, help, shown = "--" + name.replace("_", "-"), flag.help, flag.shown_default or default not in ("", ())
    if flag.parse:
        assert isinstance(default, tuple)
        help, shown = f"{help} Repeatable." if flag.adds_up else help, ",".join(map(str, default)) or False
        kind, default = list[str] | None, None
    option = typer.Option(
        f"{spelt}/--no-{spelt[2:]}" if flag.negatable else spelt,
        *flag.aliases,
        envvar=list(flag.variables) if len(flag.variables) > 1 else flag.variables[0],
        help=help,
        metavar=flag.metavar,
        min=flag.low,
        max=flag.high,
        show_default=False if flag.secret else shown,  # The config file's value would count as the default.
        case_sensitive=False,
    )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def read_settings(context: typer.Context, given: Mapping[str, Any]) -> Settings:
    """A flag wins over its variable, and that over the config file."""
    values = {name: value for name, value in given.items() if name in FLAGS}
    for name, value in values.items():
        flag = FLAGS[name]
        for variable in flag.variables if flag.guards else ():
            if os.environ.get(variable) == "":  # It would count as unset, as when a secret has failed to arrive.
                raise FatalError(f"{variable} is set but empty; give it a value, or unset it")
        if flag.guards and value in ("", Path()):
            raise FatalError(f"--{name.replace('_', '-')} is empty; give it a value, or leave it out")
        if source_of(context, name) == "ENVIRONMENT":
            if flag.parse:  # typer has split it at its spaces.
                value = [os.environ[flag.variables[0]]]
            elif flag.counts and not flag.counts(value):
                value = (context.default_map or {}).get(name, "")
        elif flag.parse and not flag.adds_up and source_of(context, name) == "COMMANDLINE":
            value = value[-1:]
        if value in (None, "", [], ()):
            values[name] = _FIELDS[name].default
        else:
            values[name] = flag.parse(value) if flag.parse else value
    return Settings(**values)


def source_of(context: typer.Context, name: str) -> str:
    source = context.get_parameter_source(name)
    return source.name if source else ""


def read_config(context: typer.Context, path: Path | None) -> Path | None:
    """Called before the other options are read, to give them their defaults."""
    if path:
        from tokenloom_cli.command_line import config_file

        try:
            context.default_map = config_file.read(path)
        except FatalError as error:
            context.fail(str(error))
    return path


def drop_service_links() -> None:
    """For a Service named prometheus, Kubernetes sets PROMETHEUS_PORT to tcp://..., which is no setting of ours."""
    for name in [name for name, value in os.environ.items() if name.endswith("_PORT") and value.startswith("tcp://")]:
        del os.environ[name]


class ServeCommand(TyperCommand):
    """A command that takes a server's settings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except Exception as error:
            own = {name for option in self.params for name in option.opts}
            names = (argument.partition("=")[0] for argument in args)
            advice = [one for name in names if name not in own and (one := vllm_flags.advice(name))]
            if advice and type(error).__name__ == "NoSuchOption":  # typer does not export the class.
                ctx.fail("\n".join(advice))
            if (option := getattr(error, "param", None)) and self._came_from_file(ctx, option, args):
                ctx.fail(f"{option.opts[0][2:]} in the config file is not valid: {vars(error)['message']}")
            raise

    @staticmethod
    def _came_from_file(ctx: Any, option: Any, args: list[str]) -> bool:
        typed = any(argument.partition("=")[0] in option.opts for argument in args)
        return option.name in (ctx.default_map or {}) and not typed and not option.resolve_envvar_value(ctx)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Under headings. typer does that only in tables, which cut long flag names short."""
        records = {one.name: record for one in self.get_params(ctx) if (record := one.get_help_record(ctx))}
        groups = {"Options": [name for name in records if name not in FLAGS], **GROUPS}
        for heading, names in groups.items():
            if rows := [records[name] for name in names if name in records]:
                with formatter.section(heading):
                    formatter.write_dl(rows)
