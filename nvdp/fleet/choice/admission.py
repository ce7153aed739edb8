"""This module says what a new pod becomes: which model and base it is given, or why it is refused.

The controller's webhook carries the answer out. The commands foresee it, since a pod that is refused never
exists, and a template shows none of the names that admission adds.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nvdp.config.name_table import STOCK_NAME
from nvdp.config.names import name_problem
from nvdp.fleet.census.quota_marks import assigned_aliases
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.choice import edits, pod_marks, quota_rules
from nvdp.fleet.choice.choice import Candidate, Standing, Surroundings, Verdict, choose
from nvdp.fleet.choice.groups import ALONE, Siblings
from nvdp.fleet.choice.scopes import binds
from nvdp.fleet.choice.supply import Supply
from nvdp.kube.objects import Metadata, NodeSelector, Object, Pod, PodSpec, Quantity, ResourceQuota
from nvdp.model import DEFAULT_DOMAIN, EMPTY
from nvdp.support.errors import one_line
from nvdp.support.reasons import Reason, ReasonType

QUOTA_LACKS_MODEL = ReasonType(
    "QuotaLacksModel",
    "no model of the quota {quota} can run this pod: {why}",
    "Change what the message names in the pod, or have a model that fits added to the quota.",
)
NO_LISTED_MODEL = ReasonType(
    "NoListedModel",
    "no model of its annotation nvdp.local/models can run this pod: {why}",
    "List models as `nvdp usage` names them, with commas between, such as `gpu-h100, gpu-a100`. Under a "
    "quota that assigns models, one of them must be the quota's.",
)
REFUSALS = {
    kind.code: kind
    for kind in (
        QUOTA_LACKS_MODEL,
        NO_LISTED_MODEL,
        quota_rules.QUOTA_EXCEEDED,
        quota_rules.QUOTA_CLOSED,
        quota_rules.QUOTA_REFUSES_NODE_NAME,
    )
}
_NO_METADATA = Metadata()


class Choice(NamedTuple):
    """Of a model, for one name that the pod asks for alone."""

    asked: str
    quota: str | None  # the one that assigns; None if only the pod's annotation lists models
    best: Verdict | None
    verdicts: list[Verdict]  # on each permitted model, in order


class Decision(NamedTuple):
    spec: PodSpec  # with all that it is given
    choices: tuple[Choice, ...] = ()
    notes: tuple[str, ...] = ()  # for people: each change of its model
    refusal: Reason | None = None  # no permitted model could ever run it


def default_model(namespace: Object | None, names: ResourceNames) -> str | None:
    label = namespace.metadata.labels.get(names.default_model_label) if namespace else None
    return DEFAULT_DOMAIN + label if label and label != "gpu" else None


class Admission(NamedTuple):
    """That of one namespace. A template needs `edits.with_defaults` first."""

    names: ResourceNames
    quotas: Sequence[ResourceQuota]
    default_model: str | None = None
    supply: Supply | None = None  # None: the nodes cannot be seen
    volumes: Mapping[str, NodeSelector] = EMPTY  # by the claim's name
    tolerates_stock: bool = False  # with default models on, GPU pods tolerate the taint nvidia.com/gpu

    def decide(
        self, spec: PodSpec, metadata: Metadata = _NO_METADATA, siblings: Siblings = ALONE
    ) -> Decision:
        """A quota's assignment outranks the pod's list of models, and both outrank the default model."""
        if self.tolerates_stock and any(name.startswith(DEFAULT_DOMAIN) for name in spec.requests()):
            spec = edits.tolerating(spec, STOCK_NAME)
        if self.names.adds_base:
            spec = edits.with_counts(spec, self._with_bases)
        decision = self._assigned(Decision(spec), metadata, siblings)
        if not (decision.refusal or any(choice.asked == STOCK_NAME for choice in decision.choices)):
            defaulted = self._with_default(decision)
            # The default may be a real name whose aliases the quota assigns.
            decision = (
                decision if defaulted is decision else self._assigned(defaulted, _NO_METADATA, siblings)
            )
        return decision

    def completed(
        self, spec: PodSpec, metadata: Metadata = _NO_METADATA, siblings: Siblings = ALONE
    ) -> PodSpec:
        return self.decide(spec, metadata, siblings).spec

    def outcomes(self, spec: PodSpec, metadata: Metadata = _NO_METADATA) -> list[PodSpec]:
        """What the pod may become, as one model after another fills."""
        decision = self.decide(spec, metadata)
        verdicts = (verdict for choice in decision.choices for verdict in choice.verdicts)
        reachable = [each.candidate.spec for each in verdicts if each.standing is not Standing.OUT_OF_REACH]
        return [self.completed(each) for each in reachable] or [decision.spec]

    def refusals(
        self, spec: PodSpec, metadata: Metadata = _NO_METADATA, siblings: Siblings = ALONE
    ) -> list[Reason]:
        """Why a new pod from this template is turned away."""
        decision = self.decide(spec, metadata, siblings)
        if decision.refusal:
            return [decision.refusal]
        if not any(quota_rules.refusals(decision.spec, self.quotas, self.names)):
            return []
        specs = self.outcomes(spec, metadata)
        reasons = (reason for each in specs for reason in quota_rules.refusals(each, self.quotas, self.names))
        return list(dict.fromkeys(reasons))

    def as_asked(self, pod: Pod) -> PodSpec:
        """The pod without the models that it was given."""
        spec = pod.spec
        for model, asked in pod_marks.given(pod.metadata).models.items():
            base = self._base_of(model)
            spec = edits.renamed(edits.without(spec, model) if base else spec, base or model, asked)
        return spec

    def reconsider(self, pod: Pod, siblings: Siblings = ALONE) -> Decision:
        """What a replacement would get for this unbound pod. It has no choices if the pod had none."""
        freed = Counter({name: -count for name, count in pod.spec.requests().items()})
        return self.charged(freed, pod.spec).decide(self.as_asked(pod), pod.metadata, siblings)

    def charged(self, requests: Counter[str], spec: PodSpec | None = None) -> "Admission":
        """As it is once these requests count. With `spec`, they do so in the quotas that count that pod."""

        def with_pod(quota: ResourceQuota) -> ResourceQuota:
            if spec and not binds(quota, spec):
                return quota
            return with_used(quota, {name: max(quota.used(name) + n, 0) for name, n in requests.items()})

        return self._replace(quotas=[with_pod(quota) for quota in self.quotas])

    def _assigned(self, decision: Decision, metadata: Metadata, siblings: Siblings) -> Decision:
        spec = decision.spec
        if spec.node_name:  # the kubelet would admit a model that its node lacks
            return decision
        quotas = [quota for quota in self.quotas if binds(quota, spec)]
        assigns = self.names.assigns or not self.names.has_seen_policies
        permitted = {
            name: each.metadata.name for each in quotas if assigns for name in assigned_aliases(each)
        }
        listed = pod_marks.listed_models(metadata)
        requests = spec.requests()
        for asked in sorted(name for name in requests if not self._base_of(name)):
            own = self._serving(list(permitted), asked)
            named = [name for name in requests if self._base_of(name) == asked]
            if named and (own or listed):
                decision = decision._replace(spec=edits.with_alias(decision.spec, named[0], asked, named))
            elif own or (listed and self._is_listed_for(asked, listed, requests)):
                quota = permitted[own[0]] if own else None
                decision = self._chosen(decision, asked, quota, own, listed, quotas, siblings)
            if decision.refusal:
                break
        return decision

    def _serving(self, models: list[str], asked: str) -> list[str]:
        """An alias goes beside its base, and a real name replaces nvidia.com/gpu.

        So does the alias of another base, unless the quota has aliases of nvidia.com/gpu: a pod that asks for
        a whole GPU must not overflow onto the slices that were listed for other pods.
        """
        bases = {model: self._base_of(model) for model in models}
        if asked == STOCK_NAME and asked not in bases.values():
            return models
        return [model for model, base in bases.items() if (base or STOCK_NAME) == asked]

    def _is_listed_for(self, asked: str, listed: list[str], requests: Counter[str]) -> bool:
        bases = set(map(self._base_of, listed))
        return asked in bases or (
            asked == STOCK_NAME and requests.keys().isdisjoint({*bases, *listed} - {asked})
        )

    def _chosen(
        self,
        decision: Decision,
        asked: str,
        quota: str | None,
        permitted: list[str],
        listed: list[str],
        quotas: list[ResourceQuota],
        siblings: Siblings,
    ) -> Decision:
        if quota and asked != STOCK_NAME and asked not in map(self._base_of, listed):
            listed = []  # they are meant for another of the pod's names
        unfit = {name: why for name in listed if (why := self._why_unfit(name, asked, quota, permitted))}
        models = [name for name in listed or permitted if name not in unfit]
        candidates = [self._candidate(decision.spec, asked, model) for model in models]
        around = Surroundings(self.names, quotas, self.supply, self.volumes)
        best, verdicts = choose(candidates, around, siblings, is_pods_order=bool(listed))
        choices = (*decision.choices, Choice(asked, quota, best, verdicts))
        if best is None:
            why = one_line("; ".join([*(str(each.why_not) for each in verdicts), *unfit.values()]))
            refusal = (
                NO_LISTED_MODEL(why=why)
                if listed
                else QUOTA_LACKS_MODEL(quota=quota, aliases=models, why=why)
            )
            return decision._replace(choices=choices, refusal=refusal)
        source = f"the quota {quota}" if quota else f"its annotation {pod_marks.MODELS}"
        passed = (_why_passed(each, best, siblings) for each in verdicts[: verdicts.index(best)])
        note = "; ".join([f"{source} {_change(asked, best.candidate)}", *passed])
        return Decision(best.candidate.spec, choices, (*decision.notes, note))

    def _why_unfit(self, name: str, asked: str, quota: str | None, permitted: list[str]) -> str | None:
        """Of a model that the pod lists."""
        if quota:
            return (
                None
                if name in permitted
                else f"the quota {quota} assigns {', '.join(permitted)}, and not {name}"
            )
        base = self._base_of(name)
        if name_problem(name) or not (base or self.supply is None or self.supply.offers(name)):
            return f"{name} is no model that this cluster knows"
        return None if asked in (base, STOCK_NAME) else f"{name} is no alias of {asked}"

    def _candidate(self, spec: PodSpec, asked: str, model: str) -> Candidate:
        base = self._base_of(model)
        device = base or model
        spec = edits.renamed(spec, asked, device)
        spec = edits.with_alias(spec, model, base) if base else spec
        # ExtendedResourceToleration would add these only later, and the choice must count on them now.
        if self.supply and edits.toleration_for(asked) in spec.tolerations:
            for name in filter(self.supply.has_taint, (device, model)):
                spec = edits.tolerating(spec, name)
        return Candidate(model, device, spec)

    def _with_default(self, decision: Decision) -> Decision:
        """A pod that has chosen another model, or that could never run on this one, is left alone."""
        model, spec = self.default_model, decision.spec
        if not model or name_problem(model):
            return decision
        base = self._base_of(model)
        requests = spec.requests()
        others = requests.keys() - {STOCK_NAME, base}
        chose_by_name = model not in requests and any(map(self.names.has_cards, others))
        candidate = self._candidate(spec, STOCK_NAME, model)
        is_changed = candidate.spec.all_containers != spec.all_containers
        if chose_by_name or (base and spec.node_name) or not is_changed:
            return decision
        around = Surroundings(self.names, (), self.supply, self.volumes)
        if not choose([candidate], around, ALONE, is_pods_order=False)[0]:
            return decision
        asked = STOCK_NAME if STOCK_NAME in requests else candidate.device
        return decision._replace(spec=candidate.spec, notes=(*decision.notes, _change(asked, candidate)))

    def _base_of(self, name: str) -> str | None:
        return quota_rules.base_of(name, self.quotas, self.names)

    def _with_bases(self, counts: Counter[str]) -> Counter[str]:
        bases = {base: count for name, count in counts.items() if (base := self._base_of(name))}
        return Counter(bases | dict(counts))


def with_used(quota: ResourceQuota, used: Mapping[str, int]) -> ResourceQuota:
    counts = {f"requests.{name}": Quantity(count) for name, count in used.items()}
    return replace(quota, status=replace(quota.status, used=quota.status.used | counts))


def _change(asked: str, candidate: Candidate) -> str:
    name, device, _ = candidate
    changes = [f"replaced {asked} with {device}"] if device != asked else []
    changes += [f"added {name} beside {device}"] if name != device else []
    return ", and ".join(changes) or f"kept {asked}"


def _why_passed(verdict: Verdict, best: Verdict, siblings: Siblings) -> str:
    if best.name in siblings.models:
        return f"the pods that it works with do not have {verdict.name}"
    if verdict.why_not:
        is_longer = verdict.standing is best.standing and verdict.queue > best.queue
        return verdict.why_not.message + (", and more pods wait for it" if is_longer else "")
    if best.preference > verdict.preference:
        return f"{verdict.name} suits its preferred node affinity less"
    return f"{verdict.name} has room for fewer of the pods that work together"
