"""This module declares flags for click, and the flags that several commands share.

Every flag of nvdp also has a variable, and takes the spellings of the stock plugin, a Go program. A flag's
text is parsed as a config value is, so the same mistake gets the same message in either place.
"""

import os
import re
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from nvdp.config import reader, value_types
from nvdp.config.document import MAX_BYTES
from nvdp.config.fields import Field, Findings, Invalid
from nvdp.config.files import envelope
from nvdp.config.files.envelope import Choices, Selection
from nvdp.config.reader import Override, Overrides
from nvdp.config.settings import FLAG_KEYS, Settings
from nvdp.daemon.config import config_files
from nvdp.kubelet.paths import DEFAULT_SOCKET, KubeletPaths
from nvdp.support.errors import InputError, closest, quoted

Parse = Callable[[Field], Any]
Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]

_HELP_INDENT = 4
_REPORT = "nvdp.report"

one_of = value_types.one_of
integer = value_types.integer


def path(field: Field) -> Path | None:
    return Path(field.text()) if field.text() else None


def object_name(field: Field) -> str:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", field.text()):
        raise Invalid(f'{quoted(field.text())} is not a Kubernetes name: use up to 63 of a-z, 0-9 and "-"')
    return field.text()


def words(field: Field) -> tuple[str, ...]:
    return tuple(word.text() for word in field.words())


def seconds(field: Field) -> float:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?s?", field.text()):
        raise Invalid(f"expected a number of seconds, such as 15, but found {quoted(field.text())}")
    return float(field.text().removesuffix("s"))


def _is_switch(parse: Parse) -> bool:
    return parse in (Field.boolean, value_types.BOOLEAN, value_types.BOOLEAN_OR_AUTO)


class Flag(click.Option):
    """The command line outranks the variables, and an empty variable counts as unset."""

    def __init__(
        self, names: list[str], *, parse: Parse, variables: list[str], fallback: object, **attributes: Any
    ) -> None:
        super().__init__(names, **attributes)
        self.parse = parse
        self.variables = variables
        self.fallback = fallback

    def given(self, ctx: click.Context, typed: Any) -> Override | None:
        if ctx.get_parameter_source(self.name) is ParameterSource.COMMANDLINE:
            return Override(self.opts[0], ",".join(typed) if self.multiple else typed)
        set_variables = (name for name in self.variables if os.environ.get(name))
        return next((Override(f"${name}", os.environ[name]) for name in set_variables), None)

    def process_value(self, ctx: click.Context, value: Any) -> Any:
        given = self.given(ctx, value)
        report = ctx.meta.setdefault(_REPORT, Findings())
        parsed = Field.of_text(given.text, given.source, report).read(self.parse) if given else None
        return (ctx.default_map or {}).get(self.name, self.fallback) if parsed is None else parsed

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        value = "[=BOOL]" if _is_switch(self.parse) else " VALUE"
        default = "" if self.fallback in (None, False, ()) else f" (default: {self.fallback})"
        variables = ", ".join(f"${name}" for name in self.variables)
        return ", ".join(self.opts) + value, f"{self.help}{default} [{variables}]"

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if not incomplete.startswith("-") and self.parse is path:
            return [CompletionItem(incomplete, type="file")]
        choices = getattr(self.parse, "choices", ())
        return [CompletionItem(choice) for choice in choices if choice.startswith(incomplete)]


class RepeatedFlag(Flag):
    """Keeps each of its values whole, for paths that may have a comma in them."""

    def __init__(self, names: list[str], **attributes: Any) -> None:
        attributes["multiple"] = True
        super().__init__(names, **attributes)

    def process_value(self, ctx: click.Context, value: Any) -> tuple[str, ...]:
        given = self.given(ctx, value)
        if ctx.get_parameter_source(self.name) is ParameterSource.COMMANDLINE:
            return tuple(filter(None, value))
        return (given.text,) if given else ()


class ConfigFlag(Flag):
    """Overrides a config key. Its text stays unparsed here, because it is read with the file."""

    def process_value(self, ctx: click.Context, value: Any) -> Override | None:
        return self.given(ctx, value)


class Command(click.Command):
    allow_extra_args = True  # so that parse_args can word the refusal

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end_of_flags = args.index("--") if "--" in args else len(args)
        respelt = [self._respell(ctx, word) for word in args[:end_of_flags]]
        try:
            unknown = super().parse_args(ctx, respelt + args[end_of_flags:])
        except click.NoSuchOption as error:
            unknown = [error.option_name]
        except click.UsageError as error:
            error.ctx = ctx
            raise
        if ctx.resilient_parsing:
            return unknown
        if unknown:
            guess = closest(unknown[0], (name for param in self.params for name in param.opts))
            hint = f" (did you mean {guess}?)" if guess and guess.startswith("-") else ""
            ctx.fail(f"unknown argument {quoted(unknown[0])}{hint}")
        if errors := ctx.meta.get(_REPORT, Findings()).errors:
            raise InputError(*errors)
        return []

    def _respell(self, ctx: click.Context, word: str) -> str:
        """Turns Go's -flag and -o=json into what click reads."""
        by_name = {name: param for param in self.get_params(ctx) for name in param.opts}
        name, equals, value = word.partition("=")
        if re.fullmatch(r"-[a-z][-a-z]+", name) and (f"-{name}" in by_name or name[:2] not in by_name):
            name = f"-{name}"
        param = by_name.get(name)
        if not isinstance(param, Flag):
            return name + equals + value
        has_positionals = any(isinstance(other, click.Argument) for other in self.params)
        if _is_switch(param.parse) and has_positionals and not (equals or isinstance(param, ConfigFlag)):
            return f"{param.opts[0]}=true"  # the next word is not this switch's value
        return param.opts[0] + equals + value

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        sections: dict[str, list[click.Option]] = {
            "Flags": [option for option in options if not isinstance(option, ConfigFlag)],
            "Flags that override the config": [
                option for option in options if isinstance(option, ConfigFlag)
            ],
        }
        for title, members in sections.items():
            if rows := [row for option in members if (row := option.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=_HELP_INDENT)


def command(description: str) -> Callable[[Callback], Command]:
    return click.command(cls=Command, help=description, options_metavar="[FLAGS]")


def flag(
    names: str,
    description: str,
    parse: Parse = Field.text,
    default: object = None,
    *,
    variables: str = "",
    parameter: str = "",
    repeats: bool = False,
    cls: type[Flag] = Flag,
) -> Decorator:
    """`names` and `variables` are separated by spaces. Repeated values are joined by commas."""
    name = names.split()[0].lstrip("-").replace("-", "_")
    # A bare NODE or OUTPUT is too likely to be set for some other program.
    variables = variables or (name if "_" in name else f"nvdp_{name}").upper()
    optional_value = {"is_flag": False, "flag_value": "true"} if _is_switch(parse) else {}
    return click.option(
        *names.split(),
        parameter or name,
        cls=cls,
        help=description,
        parse=parse,
        variables=variables.split(),
        fallback=default,
        multiple=repeats or parse is words,
        **optional_value,
    )


def switch(names: str, description: str, *, variables: str = "") -> Decorator:
    return flag(names, description, Field.boolean, False, variables=variables)


def _together(*decorators: Decorator) -> Decorator:
    def decorate(callback: Callback) -> Callback:
        for decorator in reversed(decorators):
            callback = decorator(callback)
        return callback

    return decorate


output = flag("--output -o", "table or json", one_of("table", "json"), "table")
state_dir = flag("--state-dir", "the daemon's state and control socket", path, Path("/run/nvdp"))
log = _together(
    flag("--log-format", "text or json", one_of("text", "json"), "text"),
    flag("--log-level", "debug, info, warning or error", one_of("debug", "info", "warning", "error"), "info"),
)
kubeconfig = _together(
    # KUBECONFIG may list several files, so it is read where they are merged.
    flag("--kubeconfig", "in place of KUBECONFIG and ~/.kube/config"),
    flag("--context", "the kubeconfig's context to use"),
)
resources = flag("--resource", "names outside nvidia.com that are GPUs too, such as example.com/*", words, ())
cluster = _together(kubeconfig, resources)


def kubelet(callback: Callback) -> Callback:
    """Gives the command `kubelet: KubeletPaths`."""

    @flag(
        "--kubelet-socket",
        "the kubelet's registration socket; nvdp's own go beside it",
        default=DEFAULT_SOCKET,
    )
    @flag("--pod-resources-socket", "if not ../pod-resources/kubelet.sock from that socket's folder")
    @wraps(callback)
    def with_paths(kubelet_socket: str, pod_resources_socket: str | None, **others: Any) -> None:
        callback(kubelet=KubeletPaths.of(kubelet_socket, pod_resources_socket), **others)

    return with_paths


class ConfigOptions(NamedTuple):
    """Where the config is, which of several to use, and the flags that override it."""

    file: Path | None
    selection: Selection
    overrides: Overrides

    def choices(self) -> Choices:
        """Reads the file. A pipe can be read only once, so keep the result."""
        if self.file != Path("-"):
            return config_files.read(self.file).choices()
        data = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
        if not data.strip():
            raise InputError("standard input is empty; did the command before the pipe fail?")
        return envelope.of_file("standard input", data)

    def settings(self) -> Settings:
        choices = self.choices()
        return reader.read(choices, choices.pick(self.selection), self.overrides)


def config(callback: Callback) -> Callback:
    """Gives the command `config: ConfigOptions`."""
    overriding = [
        flag(
            key.flag,
            key.help,
            key.type,
            variables=key.variable,
            parameter=key.attribute,
            repeats=key.type.is_list,
            cls=ConfigFlag,
        )
        for key in FLAG_KEYS
    ]

    @flag(
        "--config-file",
        "the config file, or a mounted ConfigMap's folder",
        path,
        variables="CONFIG_FILE CONFIG_FILE_SRCDIR",
    )
    @flag("--default-config", "which of several configs to use where no node label says")
    @flag(
        "--fallback-strategies",
        "what to try after that, of named, single and empty (default: named,single)",
        envelope.FALLBACKS,
        repeats=True,
    )
    @_together(*overriding)
    @wraps(callback)
    def with_config(
        config_file: Path | None,
        default_config: str | None,
        fallback_strategies: tuple[str, ...] | None,
        **others: Any,
    ) -> None:
        overrides = {key.attribute: given for key in FLAG_KEYS if (given := others.pop(key.attribute))}
        selection = Selection(default=default_config, fallbacks=fallback_strategies)
        callback(config=ConfigOptions(config_file, selection, overrides), **others)

    return with_config


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
