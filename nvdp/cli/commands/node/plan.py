"""`nvdp plan` shows what a config would do, so that an operator can check it before any node runs it.

It plans each chosen config on each chosen node. One refusal does not hide the other results, so a single
run shows everything that needs fixing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import click
from click.core import ParameterSource
from msgspec.structs import asdict

from nvdp.cli import nodes, options, preview
from nvdp.cli.commands.fleet import cluster_plan
from nvdp.cli.render import node_tables
from nvdp.cli.render.tables import table
from nvdp.config import reader
from nvdp.config.files.envelope import NO_CONFIG_FOUND, NO_KEY_CHOSEN
from nvdp.config.settings import Flags, Settings
from nvdp.daemon.serve_options import NODE_LABEL
from nvdp.kubelet.paths import KubeletPaths
from nvdp.reporting.json_formats import (
    PlannedEntry,
    PlansDocument,
    PreviewDocument,
    ReasonEntry,
    UnplannedEntry,
)
from nvdp.support.errors import InputError, one_line
from nvdp.support.reasons import Reason, ReasonType

ONLY_LABELLED_NODES = ReasonType(
    "ConfigOnlyOnLabelledNodes",
    "{where}: a node with no label gets no config; to plan the keys, add --all-keys or --default-config KEY",
    "No key is the default and the fallback is `empty`, as it always is with the GPU Operator. So a key "
    "applies only to the nodes whose label names it.",
)

_NOT_WITH = {
    "cluster": ("node_names", "old_file", "all_keys", "check"),
    "check": ("old_file",),
    "file": ("config_file",),
}
_ONLY_WITH_CLUSTER = ("selector", "node_label", "kubeconfig", "context", "resource")


class _Configs(NamedTuple):
    by_key: dict[str | None, Settings | InputError]  # None stands for a node that gets no config
    # These two are about which key a node with no label gets.
    problems: tuple[Reason, ...] = ()
    warnings: tuple[Reason, ...] = ()


class _Outcome(NamedTuple):
    node: str | None
    key: str | None
    problems: tuple[Reason, ...] = ()
    document: PreviewDocument | None = None
    checked: Settings | None = None  # the config, if it was judged without a node

    @property
    def warnings(self) -> Sequence[Reason]:
        if self.checked:
            return self.checked.warnings
        details = self.document.warning_details if self.document else ()
        return [Reason(entry.message, entry.code, entry.facts) for entry in details]


@options.command(
    "Show what a config would offer and why. Changes nothing. FILE is the same as --config-file: a config, "
    "a ConfigMap, chart values, a release of Flux, Argo CD or Kustomize, or - for standard input."
)
@click.argument("file", required=False, type=click.Path(readable=False, path_type=Path))
@options.flag(
    "--node",
    f"{nodes.NODE_HELP}; may be repeated",
    default=(),
    parameter="node_names",
    cls=options.RepeatedFlag,
)
@options.switch("--all-keys", "plan every config of a ConfigMap, not only the one that this node would get")
@options.switch("--check", "only say whether every config is accepted; needs no GPU, and no --node")
@options.switch("--strict", "exit with 2 on any warning; with --cluster, if anything would break")
@options.flag(
    "--from",
    "an older config: show the difference, and which pods it waits for",
    options.path,
    parameter="old_file",
)
@options.switch("--cluster", "plan every GPU node of the cluster from its labels, and list what would break")
@options.flag("--selector -l", "with --cluster, only the nodes with these labels get the config")
@options.flag("--node-label", "with --cluster, the label that picks a node's config", default=NODE_LABEL)
@options.cluster
@options.output
@options.state_dir
@options.config
@options.kubelet
def command(
    file: Path | None,
    node_names: tuple[str, ...],
    all_keys: bool,
    check: bool,
    strict: bool,
    old_file: Path | None,
    cluster: bool,
    selector: str | None,
    node_label: str,
    kubeconfig: str | None,
    context: str | None,
    resource: tuple[str, ...],
    output: str,
    state_dir: Path,
    config: options.ConfigOptions,
    kubelet: KubeletPaths,
) -> None:
    _refuse_contradicting_flags()
    config = config._replace(file=file or config.file)
    if [str(config.file), str(old_file), *node_names].count("-") > 1:
        raise InputError("standard input can be read only once; give a file in place of one of the -")

    if cluster:
        cluster_plan.show(
            config,
            kubeconfig=kubeconfig,
            context=context,
            resources=resource,
            selector=selector,
            node_label=node_label,
            strict=strict,
            output=output,
        )
        return

    every_key = all_keys or check
    configs = _every_config(config) if every_key else _chosen_config(config)
    if check and not node_names:
        outcomes = [_checked(key, settings) for key, settings in configs.by_key.items()]
    else:
        old = _old_settings(config._replace(file=old_file), configs, every_key) if old_file else {}
        outcomes = list(_planned(configs, old, node_names, kubelet, state_dir))

    warnings = [*configs.warnings, *_each_once(outcomes, lambda outcome: outcome.warnings)]
    problems = [*configs.problems, *_each_once(outcomes, lambda outcome: outcome.problems)]
    for warning in warnings:
        options.warn(warning.message)
    if every_key or len(outcomes) > 1:
        draw = _verdicts if check else _sections
        print(node_tables.as_json(_describe(configs, outcomes)) if output == "json" else draw(outcomes))
    elif not problems and (document := outcomes[0].document):
        print(node_tables.as_json(document) if output == "json" else node_tables.preview_tables(document))
    if problems:
        raise InputError(*problems)
    if strict and warnings:
        raise InputError("--strict: fix the warnings above")


def _refuse_contradicting_flags() -> None:
    """A variable may be set for another command, so only what was typed counts."""
    context = click.get_current_context()
    typed = {
        param.name: param.opts[0] if isinstance(param, click.Option) else "FILE"
        for param in context.command.params
        if context.get_parameter_source(param.name) is ParameterSource.COMMANDLINE
        and context.params[param.name]
    }
    for name, others in _NOT_WITH.items():
        for other in others:
            if name in typed and other in typed:
                context.fail(f"give either {typed[name]} or {typed[other]}")
    for name in _ONLY_WITH_CLUSTER:
        if name in typed and not context.params["cluster"]:
            context.fail(f"add --cluster, or leave out {typed[name]}")


def _chosen_config(config: options.ConfigOptions) -> _Configs:
    choices = config.choices()
    key = choices.pick(config.selection)
    settings = reader.read(choices, key, config.overrides)
    if key is None and choices.configs:
        settings = replace(settings, warnings=(*settings.warnings, ONLY_LABELLED_NODES(where=choices.file)))
    return _Configs({key: settings})


def _every_config(config: options.ConfigOptions) -> _Configs:
    choices = config.choices()
    if not choices.configs:
        problem = "there is no config here; does the ConfigMap exist, and has it any data?"
        raise InputError(NO_CONFIG_FOUND(where=choices.file, problem=problem))
    try:
        return _Configs(reader.read_all(choices, config.overrides, first=choices.pick(config.selection)))
    except InputError as error:
        by_key = reader.read_all(choices, config.overrides)
        reasons = error.reasons
        # A fleet in which every node has a label needs no default.
        is_harmless = reasons[0].code == NO_KEY_CHOSEN.code
        return _Configs(by_key, warnings=reasons) if is_harmless else _Configs(by_key, problems=reasons)


def _old_settings(old: options.ConfigOptions, new: _Configs, every_key: bool) -> dict[str | None, Settings]:
    """By the new key. With every key planned, each is compared with the old config of its name."""
    choices = old.choices()
    compared = {
        key: key if every_key and key in choices.configs else choices.pick(old.selection)
        for key in new.by_key
    }
    # The old config may be running with a misspelt section, which is perhaps what the new one fixes.
    return {
        key: reader.read(choices, old_key, old.overrides, lenient=True) for key, old_key in compared.items()
    }


def _checked(key: str | None, settings: Settings | InputError) -> _Outcome:
    if isinstance(settings, InputError):
        return _Outcome(None, key, settings.reasons)
    return _Outcome(None, key, tuple(preview.errors_on_any_node(settings)), checked=settings)


def _planned(
    configs: _Configs,
    old: dict[str | None, Settings],
    node_names: Sequence[str],
    kubelet: KubeletPaths,
    state_dir: Path,
) -> Iterator[_Outcome]:
    read_node = cache(nodes.read_node)
    names: Sequence[str | None] = list(dict.fromkeys(node_names))
    for name in names or [None]:
        for key, settings in configs.by_key.items():
            if isinstance(settings, InputError):
                yield _Outcome(name, key, settings.reasons)
                continue
            # No flag matters to a simulated node, which may be a pipe that can be read only once.
            node, machine = read_node(name, Flags() if name else settings.flags, state_dir)
            try:
                document = preview.describe(settings, node, machine, old.get(key), None if name else kubelet)
            except InputError as error:
                yield _Outcome(name, key, error.reasons)
            else:
                yield _Outcome(name, key, document=document)


def _each_once(
    outcomes: list[_Outcome], messages_of: Callable[[_Outcome], Sequence[Reason]]
) -> Iterator[Reason]:
    """A message that holds on only some of the nodes starts with their names."""
    nodes_by_message: dict[Reason, dict[str | None, None]] = {}
    for outcome in outcomes:
        for message in messages_of(outcome):
            nodes_by_message.setdefault(message, {})[outcome.node] = None
    node_count = len({outcome.node for outcome in outcomes})
    for message, names in nodes_by_message.items():
        yield (
            message
            if len(names) == node_count
            else Reason(f"on {one_line(', '.join(map(str, names)))}: {message}")
        )


def _describe(configs: _Configs, outcomes: list[_Outcome]) -> PlansDocument:
    return PlansDocument(list(map(_entry, outcomes)), _reasons(configs.problems), _reasons(configs.warnings))


def _entry(outcome: _Outcome) -> PlannedEntry | UnplannedEntry:
    heading = outcome.node, outcome.key, _reasons(outcome.problems)
    if outcome.document:
        return PlannedEntry(*heading, **asdict(outcome.document))
    if outcome.checked:
        return UnplannedEntry(*heading, list(map(str, outcome.warnings)), _reasons(outcome.warnings))
    return UnplannedEntry(*heading)


def _reasons(reasons: Sequence[Reason]) -> list[ReasonEntry]:
    return list(map(ReasonEntry.of, reasons))


def _sections(outcomes: list[_Outcome]) -> str:
    def section(outcome: _Outcome) -> str:
        config = {None: ", with no config", "": ""}.get(outcome.key, f", with the key {outcome.key}")
        body = node_tables.preview_tables(outcome.document) if outcome.document else "The config is refused."
        return f"== {one_line((outcome.node or 'This node') + config)} ==\n{body}"

    return "\n\n".join(map(section, outcomes))


def _verdicts(outcomes: list[_Outcome]) -> str:
    rows = [
        (
            "(no config)" if outcome.key is None else outcome.key,
            outcome.node or "any",
            "refused" if outcome.problems else "accepted",
            len(outcome.warnings),
        )
        for outcome in outcomes
    ]
    return table("KEY NODE RESULT WARNINGS", rows)
