"""`nvdp quota`"""

import json
from argparse import Namespace

import yaml

from nvdp.cli import arguments, nodes
from nvdp.cli.plan import settled_plan
from nvdp.cli.usage import progress_line
from nvdp.config.fields import Field
from nvdp.config.flags import one_of
from nvdp.fleet import quota
from nvdp.fleet.usage import Census


def parser() -> arguments.Parser:
    text = (
        "Print a namespace's GPU quota, with 0 for every other name on offer. The names come from the "
        "cluster, or with --node or --config-file from that config's plan."
    )
    parser = arguments.Parser("quota", text, "[NAME=COUNT ...]")
    parser.add_argument("limits", nargs="*", metavar="NAME=COUNT", help="such as a100=1")
    parser.flag("--namespace -n", "the namespace to limit (required)", arguments.object_name)
    parser.flag("--name", "the quota's or queue's own name", arguments.object_name, "gpus")
    parser.flag("--format", "resourcequota, kueue or yunikorn", one_of(*quota.FORMATS), "resourcequota")
    parser.flag("--force", "accept a name that nothing offers", Field.boolean, False)
    parser.flag("--output -o", "yaml or json", one_of("yaml", "json"), "yaml")
    parser.flag("--node", f"{nodes.NODE_HELP}; may be repeated", arguments.words, ())
    parser.cluster_flags()
    parser.config_flags()
    return parser


def main(argv: list[str]) -> None:
    command = parser()
    found = command.read(argv)
    if not found.namespace:
        command.error("--namespace is required")
    wanted = quota.parse(found.limits)
    offered = (
        _planned_names(found) if found.node or found.config_file else _cluster_names(found, list(wanted))
    )
    limits = quota.limits(wanted, offered, force=found.force)
    manifests = quota.FORMATS[found.format](found.namespace, found.name, limits)
    if found.output == "yaml":
        print(yaml.safe_dump_all(manifests, sort_keys=False, width=10_000), end="")
    else:
        listed = {"apiVersion": "v1", "kind": "List", "items": manifests}
        print(json.dumps(manifests[0] if len(manifests) == 1 else listed, indent=2))


def _planned_names(found: Namespace) -> set[str]:
    settings, names = arguments.settings_of(found, found.config_file), set[str]()
    for node in found.node or [None]:
        names |= settled_plan(settings, *nodes.read_node(node, settings.flags)).resources.keys()
    return names


def _cluster_names(found: Namespace, named: list[str]) -> set[str]:
    from nvdp.cluster.api import Api
    from nvdp.cluster.census import count

    census = Census([*found.resource, *named])
    with progress_line() as progress:
        count(Api(found.kubeconfig, found.context), census, "nodes", None, progress)
    for name in census.strangers():
        arguments.warn(f"{name} stays unlimited; if it is a GPU of nvdp's, add --resource {name}")
    return set(census.names())
