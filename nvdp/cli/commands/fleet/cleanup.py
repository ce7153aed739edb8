"""`nvdp cleanup` removes what nvdp has left on the Nodes where it no longer runs."""

from collections import defaultdict
from contextlib import suppress

from nvdp.cli import options
from nvdp.cli.render.words import counted, some_of
from nvdp.fleet.census import leftovers
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.kube.objects import Pod
from nvdp.support.errors import one_line


@options.command(
    "Remove nvdp's annotations, conditions and retired resource names from each Node where it no longer runs."
)
@options.switch("--dry-run", "only show what would be removed")
@options.cluster
def command(dry_run: bool, kubeconfig: str | None, context: str | None, resource: tuple[str, ...]) -> None:
    # This needs the `cluster` extra, and --help does not.
    from nvdp.kube.client.api import NODES, PODS, NotFound, connect

    with connect(kubeconfig, context, writes=not dry_run) as api:
        names = ResourceNames(resource)
        nodes = list(api.list(NODES))
        for node in nodes:
            names.add_node(node)
        plugin_pods: dict[str | None, list[Pod]] = defaultdict(list)
        for pod in filter(leftovers.is_plugin, api.list(PODS)):
            plugin_pods[pod.spec.node_name].append(pod)
        spared = [node.name for node in nodes if leftovers.runs_nvdp(node, plugin_pods[node.name])]
        cleaned = 0
        counted_names: set[str] = set()
        for node in nodes:
            if node.name in spared:
                continue
            counted_names.update(leftovers.still_counted(node, names))
            found = leftovers.on(node, names)
            if found.listed():
                if not dry_run:
                    with suppress(NotFound):  # an autoscaler may have removed the Node
                        api.patch(NODES, node.name, found.removal(), status=True)
                cleaned += 1
                listed = one_line(", ".join(found.listed()))
                print(f"{node.name}: {'would remove' if dry_run else 'removed'} {listed}", flush=True)

    if not cleaned:
        print("There is nothing to remove.")
    if spared:
        print(
            f"nvdp still runs on {counted(len(spared), 'node')}, so nothing changes there: {some_of(spared)}."
        )
    if counted_names:
        print(
            f"A kubelet still counts {some_of(sorted(counted_names))}, as it does for five minutes after a "
            "plugin's end. Run this again then."
        )
