"""This module gives the commands that ask the API server their connection, progress line and output.

The client is an optional extra. It is imported only here and only when a command runs, so that `--help`
and the offline commands work without it.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import msgspec
import yaml

from nvdp.cli import options
from nvdp.fleet import documents
from nvdp.support.errors import one_line
from nvdp.support.reasons import Reason

if TYPE_CHECKING:
    from nvdp.cli.census import Census

Document = TypeVar("Document", bound=msgspec.Struct)

aliases = options.flag(
    "--alias",
    "an alias, as NAME or NAME=BASE, where no node or policy says that it is one",
    options.words,
    (),
    parameter="aliases",
)


@contextmanager
def census(
    kubeconfig: str | None, context: str | None, resources: Iterable[str], aliases: Iterable[str] = ()
) -> Iterator["Census"]:
    from nvdp.cli.census import Census
    from nvdp.kube.client.api import connect

    with connect(kubeconfig, context, _show_progress) as api:
        yield Census(api, resources, aliases)


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def show(document: Document, output: str, sections: Callable[[Document], Iterable[str]]) -> None:
    """`sections` gives the text for people, which is drawn from the same document that scripts get."""
    if output not in ("json", "yaml"):
        print("\n\n".join(sections(document)))
        return
    plain = documents.as_builtins(document)
    if output == "json":
        json.dump(plain, sys.stdout, indent=2)  # in pieces, since a large fleet's is many megabytes
        print()
    else:
        print(yaml.safe_dump(plain, sort_keys=False), end="")


def warn_of(warnings: Iterable[Reason | str]) -> None:
    for warning in warnings:
        options.warn(one_line(str(warning)))
