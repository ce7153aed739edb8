"""Command lines on which every flag also has a variable, and the flags that several commands share."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from nvdp.config import envelope, reader
from nvdp.config.envelope import Selection
from nvdp.config.fields import Field, Invalid, Report
from nvdp.config.reader import Override
from nvdp.config.settings import FLAG_KEYS, Settings
from nvdp.config.value_types import BOOLEAN, one_of
from nvdp.daemon import config_files
from nvdp.kubelet.paths import DEFAULT_SOCKET
from nvdp.support.errors import InputError, closest, quoted

Parse = Callable[[Field], Any]
HELP_WIDTH = 100


def path(field: Field) -> Path | None:
    return Path(field.text()) if field.text() else None


def object_name(field: Field) -> str:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", field.text()):
        raise Invalid(f'{quoted(field.text())} is not a Kubernetes name: use up to 63 of a-z, 0-9 and "-"')
    return field.text()


def words(field: Field) -> tuple[str, ...]:
    return tuple(word.text() for word in field.words())


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, positionals: str = "") -> None:
        super().__init__(
            f"nvdp {command}",
            f"%(prog)s [FLAGS] {positionals}".strip(),
            description,
            formatter_class=partial(_Help, width=HELP_WIDTH, max_help_position=8),
            allow_abbrev=False,
        )
        self._flags: dict[str, tuple[list[str], list[str], Parse | None, object]] = {}

    def flag(
        self, options: str, text: str, parse: Parse = Field.text, default: object = None, variables: str = ""
    ) -> None:
        name = options.split()[0].lstrip("-").replace("-", "_")
        # A bare NODE or OUTPUT is too likely to be set for some other program.
        variables = variables or (name if "_" in name else f"nvdp_{name}").upper()
        shown = f" (default: {default})" if default not in (None, False, ()) else ""
        self._add(name, options, variables, text + shown, parse, default)

    def config_flags(self) -> None:
        text = "the config file, or a mounted ConfigMap's folder"
        self.flag("--config-file", text, path, variables="CONFIG_FILE CONFIG_FILE_SRCDIR")
        self.flag("--default-config", "which of several configs to use where no node label says")
        text = "what to try after that, of named, single and empty (default: named,single)"
        self.flag("--fallback-strategies", text, envelope.FALLBACKS)
        for flag in FLAG_KEYS:
            self._add(flag.attribute, flag.flag, flag.variable, flag.help, flag.type, None, deferred=True)

    def output_flag(self) -> None:
        self.flag("--output -o", "table or json", one_of("table", "json"), "table")

    def state_dir_flag(self) -> None:
        self.flag("--state-dir", "the daemon's state and control socket", path, Path("/run/nvdp"))

    def log_flags(self) -> None:
        self.flag("--log-format", "text or json", one_of("text", "json"), "text")
        self.flag(
            "--log-level", "info, warning or error", one_of("debug", "info", "warning", "error"), "info"
        )

    def kubelet_flags(self) -> None:
        text = "the kubelet's registration socket; nvdp's own go beside it"
        self.flag("--kubelet-socket", text, default=DEFAULT_SOCKET)
        self.flag("--pod-resources-socket", "if not ../pod-resources/kubelet.sock from that socket's folder")

    def cluster_flags(self) -> None:
        # KUBECONFIG may list several files, so it is read where they are merged.
        self.flag("--kubeconfig", "in place of KUBECONFIG and ~/.kube/config")
        self.flag("--context", "the kubeconfig's context to use")
        self.flag(
            "--resource", "names outside nvidia.com that are GPUs too, such as example.com/*", words, ()
        )

    def _add(
        self,
        name: str,
        options: str,
        variables: str,
        text: str,
        parse: Parse,
        default: object,
        *,
        deferred: bool = False,
    ) -> None:
        is_switch = parse in (Field.boolean, BOOLEAN)
        repeats = parse is words or getattr(parse, "is_list", False)
        how: dict[str, Any] = {"action": _Append if repeats else "store"}
        if is_switch:
            how = {"const": "true"} | ({"nargs": "?"} if deferred else {"action": "store_const"})
        text += f" [{', '.join(f'${variable}' for variable in variables.split())}]"
        self.add_argument(*options.split(), dest=name, help=text, **how)
        self._flags[name] = options.split(), variables.split(), None if deferred else parse, default

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        """The config's flags come back unparsed in `overrides`, since they are read with the file."""
        found, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            guess = closest(
                unknown[0].partition("=")[0], (o for spec in self._flags.values() for o in spec[0])
            )
            self.error(
                f"unknown argument {quoted(unknown[0])}" + (f" (did you mean {guess}?)" if guess else "")
            )
        report, found.overrides = Report(), {}
        for name, (options, variables, parse, default) in self._flags.items():
            typed = getattr(found, name)
            given = [] if typed is None else [Override(options[0], typed)]
            given += [Override(f"${v}", os.environ[v]) for v in variables if os.environ.get(v)]
            if parse is None and given:
                found.overrides[name] = given[0]
            value = (
                Field.of_text(given[0].text, given[0].source, report).read(parse) if parse and given else None
            )
            setattr(found, name, default if value is None else value)
        if report.errors:
            raise InputError(*report.errors)
        return found

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


class _Append(argparse.Action):
    def __call__(
        self, _: object, namespace: argparse.Namespace, value: Any, option: str | None = None
    ) -> None:
        setattr(namespace, self.dest, ",".join(filter(None, (getattr(namespace, self.dest), value))))


class _Help(argparse.HelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        """Python's own form repeats the value after each spelling, and differs between releases."""
        if not action.option_strings:
            return super()._format_action_invocation(action)
        value = " VALUE" if action.nargs is None else "[=BOOL]" if action.nargs else ""
        return ", ".join(action.option_strings) + value


def selection_of(found: argparse.Namespace) -> Selection:
    return Selection(None, found.default_config, found.fallback_strategies)


def settings_of(found: argparse.Namespace, file: Path | None) -> Settings:
    choices = config_files.read(file).choices()
    return reader.read(choices, choices.pick(selection_of(found)), found.overrides)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
