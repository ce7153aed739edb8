"""This module learns which of a cluster's extended resources are GPUs, and which of those are aliases.

Kubernetes knows neither. An alias that is taken for a real name counts its GPUs twice and gives a quota
that blocks every pod, so each source that can tell them apart is asked.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

import msgspec

from nvdp.config import names
from nvdp.config.fields import Invalid
from nvdp.config.name_table import STOCK_NAME, NameTable
from nvdp.kube import annotation
from nvdp.kube.objects import ApiNode, Object
from nvdp.support.errors import InputError, closest, quoted
from nvdp.support.reasons import Reason, ReasonType

POLICY_LABEL = "nvdp.local/aliases"  # also the key of the policy's annotation
_CLOSES_QUOTAS_LABEL = "nvdp.local/closed-quotas"
_ADDS_BASE_LABEL = "nvdp.local/adds-base"
_ASSIGNS_LABEL = "nvdp.local/assigns"

POSSIBLE_ALIAS = ReasonType(
    "PossibleAlias",
    "{name} counts as a GPU of its own, but always stands beside as many {base}; "
    "if it is an alias, add --alias {name}",
    "Nothing in the cluster says which names are aliases, as when the chart has both `status.enabled` and "
    "`admission.aliases.enabled` off. Turn one on, or pass `--alias`.",
)
UNRECOGNISED_NAME = ReasonType(
    "UnrecognisedGpuName",
    "{name} stays unlimited; if it is a GPU of nvdp's, add --resource {name}",
    "A node offers a name outside nvidia.com, and neither its labels nor its status say that nvdp serves it.",
)
UNREADABLE_ALIAS_POLICY = ReasonType(
    "UnreadableAliasPolicy",
    "the aliases of the admission policy {policy} cannot be read: {problem}",
    "The policy's annotation was edited, or is from a newer chart. Upgrade the command, or pass `--alias`.",
)


class _AliasTemplate(msgspec.Struct):
    name: str
    of: str = STOCK_NAME


class _PolicyAliases(msgspec.Struct, rename="camel"):
    version: int
    aliases: tuple[_AliasTemplate, ...] = ()
    not_aliases: tuple[str, ...] = ()
    network_resources: str = ""  # a regular expression
    default_model_label: str = ""  # empty if the default model is off


class ResourceNames:
    def __init__(self, patterns: Iterable[str] = (), aliases: Iterable[str] = ()) -> None:
        """`patterns` match GPU names outside nvidia.com. Each of `aliases` is NAME or NAME=BASE."""
        self.has_seen_policies = False
        self.closes_quotas = False  # an admission policy enforces closed quotas
        self.adds_base = False  # the controller adds the base to a pod that names an alias alone
        self.assigns = False  # the controller gives a pod the model that its quota assigns
        self.default_model_label = "nvidia.com/default-gpu"  # taken to be in use, unless a policy denies it
        self._patterns = list(patterns)
        self._given = NameTable(aliases=map(_parse_alias, aliases))
        self._policies: list[_PolicyAliases] = []
        self._table = NameTable()  # the policies' own
        self._bases: dict[str, str | None] = {}  # what nodes say of a name; None for a real one
        self._mirrors_stock: dict[str, bool] = {}  # for every extended resource that a node lists
        self._has_cards: dict[str, bool] = {}  # by the nodes' statuses; False for an IMEX domain
        self._unlisted: set[str] = set()  # a node offers these, and nvdp's status there does not list them
        self._kinds: set[tuple[str, str]] = set()  # the fleet's products, each with a MIG profile or none
        self._problems: list[Reason] = []

    def add_node(self, node: ApiNode) -> None:
        labels = node.metadata.labels
        capacity = node.status.capacity
        for name, count in capacity.items():
            if "/" not in name:
                continue
            mirrors = count in (0, capacity.get(STOCK_NAME))
            self._mirrors_stock[name] = mirrors and self._mirrors_stock.get(name, bool(count))
            if base := labels.get(f"{name}.alias-of") or labels.get(f"{name}.partial-alias-of"):
                domain = labels.get(f"{name}.alias-of-domain")
                self._bases.setdefault(name, f"{domain}/{base}" if domain else names.with_domain(base))
            elif f"{name}.replicas" in labels or f"{name}.sharing-strategy" in labels:
                self._bases.setdefault(name, None)
        publication = annotation.read(node)
        for name, resource in publication.status.resources.items() if publication.status else ():
            if publication.current or name not in self._bases:
                self._bases[name] = resource.base
            if resource.capacity:
                self._has_cards[name] = bool(resource.cards or resource.base or self._has_cards.get(name))
        if (status := publication.current) and not status.omitted:
            served = (name for name, count in node.status.allocatable.items() if count and "/" in name)
            self._unlisted.update(name for name in served if name not in status.resources)
            self._kinds.update((product, "") for product in status.models)
            self._kinds.update((kind.product, kind.profile or "") for kind in status.devices)

    def add_policy(self, policy: Object) -> None:
        labels = policy.metadata.labels
        self.closes_quotas |= labels.get(_CLOSES_QUOTAS_LABEL) == "true"
        self.adds_base |= labels.get(_ADDS_BASE_LABEL) == "true"
        self.assigns |= labels.get(_ASSIGNS_LABEL) == "true"
        try:
            listed = msgspec.json.decode(
                policy.metadata.annotations.get(POLICY_LABEL, ""), type=_PolicyAliases
            )
            if listed.version != 1:
                raise ValueError(f"their format version is {listed.version}")
            re.compile(listed.network_resources)
            for alias in listed.aliases:
                alias.name = names.template(alias.name, "product", "model", "profile")
        except (Invalid, ValueError, RecursionError, re.error) as error:
            self._problems.append(UNREADABLE_ALIAS_POLICY(policy=policy.metadata.name, problem=str(error)))
            return
        self._policies.append(listed)
        self.default_model_label = max(each.default_model_label for each in self._policies)
        self._table = NameTable(
            real=(name for each in self._policies for name in each.not_aliases),
            aliases=((alias.name, alias.of) for each in self._policies for alias in each.aliases),
            network=(each.network_resources for each in self._policies),
        )

    @property
    def tolerates_stock(self) -> bool:
        """Whether the controller lets GPU pods tolerate the taint nvidia.com/gpu, as with default models."""
        return any(policy.default_model_label for policy in self._policies)

    def is_gpu(self, name: str) -> bool:
        if name in self._bases or any(fnmatchcase(name, pattern) for pattern in self._patterns):
            return True
        return self._table.is_own(name) or bool(self._given.base_of(name))

    def has_cards(self, name: str) -> bool:
        """As `is_gpu`, but not for an IMEX domain. Without a status, only its name can tell."""
        return self.is_gpu(name) and self._has_cards.get(name, "imex" not in name)

    def base_of(self, name: str) -> str | None:
        """The real resource that an alias stands beside, or None for any other name."""
        if base := self._given.base_of(name):
            return base
        if name in self._bases:
            return self._bases[name]
        return None if self._is_other_plugins(name) else self._table.base_of(name)

    def _is_other_plugins(self, name: str) -> bool:
        """Whatever pattern it matches. A status can lag, so not if an alias gives it to one of the cards."""
        templates = (alias.name for policy in self._policies for alias in policy.aliases)
        return name in self._unlisted and not any(
            names.render(template, *kind) == name for template in templates for kind in self._kinds
        )

    def on_nodes(self) -> list[str]:
        """The GPU names that nodes list. One at 0 counts too: its nodes may be waiting for their plugin."""
        return sorted(filter(self.is_gpu, self._mirrors_stock))

    def is_on_a_node(self, name: str) -> bool:
        return name in self._mirrors_stock

    def unrecognised(self) -> list[Reason]:
        """Names that look like GPUs but are not known to be nvdp's."""
        names_of_gpus = (name for name in sorted(self._mirrors_stock) if "gpu" in name)
        return [UNRECOGNISED_NAME(name=name) for name in names_of_gpus if not self.is_gpu(name)]

    def doubts(self) -> list[Reason]:
        known = {STOCK_NAME, *self._bases, *self._unlisted}
        mirroring = (name for name in self.on_nodes() if self._mirrors_stock[name] and name not in known)
        suspects = [name for name in mirroring if not self.base_of(name)]
        return self._problems + [POSSIBLE_ALIAS(name=name, base=STOCK_NAME) for name in suspects]


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that was most likely meant. The domain is left out, since most names share it."""
    by_part = {other.partition("/")[2]: other for other in sorted(known) if other != name}
    part = name.partition("/")[2]
    containing = (other for other in by_part if part.lower() in other.lower())
    guess = next(containing, None) or closest(part, by_part)
    return by_part[guess] if guess else None


def _parse_alias(text: str) -> tuple[str, str]:
    alias, _, base = (part.strip() for part in text.partition("="))
    try:
        return names.template(alias, "product", "model", "profile"), names.template(base or STOCK_NAME)
    except Invalid as problem:
        raise InputError(f"--alias {quoted(text)} is not NAME or NAME=BASE: {problem}") from None
