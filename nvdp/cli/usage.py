"""`nvdp usage`"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nvdp.cli import arguments
from nvdp.cli.tables import table
from nvdp.fleet.usage import Census


def parser() -> arguments.Parser:
    parser = arguments.Parser(
        "usage", "Show the cluster's GPUs by model, and each namespace's use and quota."
    )
    parser.flag("--namespace -n", "show this namespace's use alone", arguments.object_name)
    parser.output_flag()
    parser.cluster_flags()
    return parser


def main(argv: list[str]) -> None:
    found = parser().read(argv)
    from nvdp.cluster.api import Api, Forbidden  # the extra may be missing, and --help must still work
    from nvdp.cluster.census import count

    api, census, namespace = Api(found.kubeconfig, found.context), Census(found.resource), found.namespace
    with progress_line() as progress:
        try:
            count(api, census, "nodes", None, progress)
            count(api, census, "pods", None, progress)
            models = census.by_model()
        except Forbidden as error:
            if not namespace:
                raise Forbidden(f"{error}, or look at one namespace with -n") from None
            progress("")
            arguments.warn(f"leaving out the table of models: {error}")
            models = None
            count(api, census, "pods", namespace, progress)
        count(api, census, "resourcequotas", namespace, progress)
    namespaces = census.by_namespace(namespace)
    if found.output == "json":
        print(json.dumps({"resources": models, "namespaces": namespaces}, indent=2))
        return
    if models is not None:
        rows = [(name, *counts.values()) for name, counts in models.items()]
        print(table("RESOURCE NODES CAPACITY HEALTHY REQUESTED FREE PENDING", rows), end="\n\n")
    cells = [
        (namespace, name, *("unlimited" if count is None else count for count in counts.values()))
        for namespace, names in namespaces.items()
        for name, counts in names.items()
    ]
    print(table("NAMESPACE RESOURCE QUOTA USED LEFT", cells))


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    def show(text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("")
