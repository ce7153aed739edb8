"""This module decides what a resource name is: a real name, an alias and of which base, or a network device.

The config reader, the plan and the cluster commands all ask it. The chart's admission policies cannot, so
`_names.tpl` builds the same table, and a test holds it to this one.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from nvdp.config.settings import Settings
from nvdp.model import DEFAULT_DOMAIN

STOCK_NAME = f"{DEFAULT_DOMAIN}gpu"
SHARED = ".shared"
DEFAULT_MIG_NAMES = {"single": STOCK_NAME, "mixed": DEFAULT_DOMAIN + "mig-{profile}"}

# NVIDIA's Network Operator shares the domain. A word of its must start a word of the name, and a name that
# starts with "gpu-", "gpu." or "mig-" is never its. Go's regular expressions have no look-ahead to say that.
NETWORK_DEVICES = (
    r"nvidia\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?"
    r"(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*"
    r"|nvidia\.com/(bf[0-9]?|ib|cx[0-9])[-_].*"
)
_PLACEHOLDER = r"\{\w+\}"
# A model has no dot, and a profile never ends in ".shared", so neither takes in a replica's name.
_PROFILE = r"([0-9]+c\.)?[0-9]+g\.[0-9]+gb([.-](me|all|gfx))*"
_ANY_VALUE = {"{model}": "[a-z0-9-]+", "{product}": "[a-z0-9-]+", "{profile}": _PROFILE}
# What NVIDIA's products give, as against a word such as "large" or "40gb".
_MODEL = (
    r"titan(-(rtx|v|xp?|z|black))?|gtx-titan(-(x|z|black))?"
    r"|(rtx(-a|-pro-)?|gt[sx]?|mx|g[bhpv]|[abhklmptv])[0-9]+[a-z]{0,2}"
    r"(-(ti|super|ada|d|laptop|max-q|blackwell|server|workstation))*"
)
_KNOWN_VALUE = {
    "{model}": rf"({_MODEL}|\{{model\}})",
    "{product}": r"\{product\}",
    "{profile}": rf"({_PROFILE}|\{{profile\}})",
}


class PossibleNames:
    """The names that some templates could give on some node.

    Templates are kept by the text before their first placeholder, so that a look-up tries few of them.
    """

    def __init__(self, templates: Iterable[str], values: Mapping[str, str] = _ANY_VALUE) -> None:
        self._values = values
        self._spelled_out: set[str] = set()
        self._by_beginning: dict[str, list[str]] = defaultdict(list)
        for template in dict.fromkeys(templates):
            if "{" in template:
                self._by_beginning[template.partition("{")[0]].append(template)
            else:
                self._spelled_out.add(template)

    def __contains__(self, name: str) -> bool:
        return any(self.giving(name))

    def giving(self, name: str) -> Iterator[str]:
        if name in self._spelled_out:
            yield name
        for length in range(len(name)):
            for template in self._by_beginning.get(name[:length], ()):
                if name.endswith(template.rpartition("}")[2]) and re.fullmatch(self._pattern(template), name):
                    yield template

    def _pattern(self, template: str) -> str:
        parts = re.split(f"({_PLACEHOLDER})", template)
        return "".join(self._values.get(part) or re.escape(part) for part in parts)


class NameTable:
    """Each entry is a name, or a template with placeholders. Of those that fit a name, the first of these
    decides: the name spelled out, a network device, and the template with the most fixed text.
    """

    def __init__(
        self, real: Iterable[str] = (), aliases: Iterable[tuple[str, str]] = (), network: Iterable[str] = ()
    ) -> None:
        """`aliases` are pairs of an alias and its base. `network` has further regular expressions."""
        self.aliases = dict(aliases)
        self.real = {STOCK_NAME, *real, *self.aliases.values()}
        self._entries = PossibleNames([*self.real, *self.aliases])
        self._base_of = lru_cache(maxsize=4096)(self._look_up)  # pods ask for few names, but may ask for any
        self._network = [re.compile(pattern) for pattern in (NETWORK_DEVICES, *network)]

    @classmethod
    def of(cls, configs: Iterable[Settings]) -> "NameTable":
        configs = list(configs)
        return cls(
            real=(name for settings in configs for name in real_names(settings)),
            aliases=((rule.name, rule.of) for settings in configs for rule in settings.naming.aliases),
        )

    def is_network_device(self, name: str) -> bool:
        spelled_out = any(n in self.real or n in self.aliases for n in (name, name.removesuffix(SHARED)))
        return not spelled_out and any(pattern.fullmatch(name) for pattern in self._network)

    def is_own(self, name: str) -> bool:
        """Whether nvdp may offer it, today or later."""
        if self.is_network_device(name):
            return False
        unshared = name.removesuffix(SHARED)
        return name.startswith(DEFAULT_DOMAIN) or name in self._entries or unshared in self._entries

    def base_of(self, name: str) -> str | None:
        """The real resource that an alias stands beside, or None for any other name."""
        return self._base_of(name)

    def _look_up(self, name: str) -> str | None:
        def rank(entry: str) -> tuple[object, ...]:
            return entry == name, len(re.sub(_PLACEHOLDER, "", entry)), entry in self.real, entry

        entry = max(self._entries.giving(name), key=rank, default=None)
        if entry is None or entry in self.real or self.is_network_device(name):
            return None
        return self.aliases[entry]


def names_of_known_products(templates: Iterable[str]) -> PossibleNames:
    """`gpu-a100` is what `gpu-{model}` gives on some node, but `gpu-large` is not."""
    return PossibleNames(templates, _KNOWN_VALUE)


def unshared_templates(settings: Settings) -> list[str]:
    """Every name or template that this config can give a GPU before it is shared, under any MIG strategy."""
    naming = settings.naming
    templates = [rule.name for rule in naming.gpus + naming.mig]
    templates += [settings.flags.default_gpu_name, naming.default_mig or DEFAULT_MIG_NAMES["mixed"]]
    if settings.flags.mig_strategy == "single":
        templates.append(DEFAULT_MIG_NAMES["single"])
    return templates


def real_names(settings: Settings, config: str = "the config") -> dict[str, str]:
    """The names and templates under which a config delivers devices, each with the place that gives it."""
    naming = settings.naming
    places = {rule.name: rule.where for rule in (*naming.gpus, *naming.mig)}
    places.setdefault(settings.flags.default_gpu_name, f"the default GPU name of {config}")
    if naming.default_mig or settings.flags.mig_strategy == "mixed":
        mig_name = naming.default_mig or DEFAULT_MIG_NAMES["mixed"]
        places.setdefault(mig_name, f"the default MIG name of {config}")
    places.setdefault(STOCK_NAME, "every node without a config")
    unshared = list(places)
    for rule in settings.sharing:
        if rule.rename:
            places.setdefault(rule.rename, rule.where)
        elif rule.rename_by_default and rule.shares and "*" not in rule.name:
            places.setdefault(rule.name + SHARED, rule.where)
    wide = (r for r in settings.sharing if r.rename_by_default and not r.rename and "*" in r.name)
    if first := next((rule for rule in wide if rule.shares), None):
        for name in unshared:
            places.setdefault(name + SHARED, first.where)
    for domain in settings.domains:
        places.setdefault(domain.name, domain.where)
    for alias in naming.aliases:
        places.setdefault(alias.of, f'"of" at {alias.where}')
    return places
