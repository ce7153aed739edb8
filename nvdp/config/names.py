"""This module checks resource names, and fills in their placeholders.

Users write the results into quotas and pod specs, so these rules never change.
"""

import re
from functools import lru_cache

from nvdp.config.fields import Invalid
from nvdp.model import DEFAULT_DOMAIN
from nvdp.support.errors import quoted

_LONGEST_PART = 63
_LONGEST_DOMAIN = 253 - len("requests.")
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_PLACEHOLDER = r"\{([^{}]*)\}"
_NOT_THE_MODEL = (
    r"nvidia|geforce|tesla|quadro|grid|gpu|generation|edition|with|design"
    r"|\d+gb?|hbm\d*e?|sxm\d*|pcie|nvl\d*|fhhl|sff|dgxs"
)


def with_domain(name: str) -> str:
    return name if "/" in name else DEFAULT_DOMAIN + name


def name_problem(name: str) -> str | None:
    """Why Kubernetes would refuse this as an extended resource's name."""
    domain, _, part = name.partition("/")
    if len(domain) > _LONGEST_DOMAIN or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", domain):
        return f"the part before / must be a lower-case DNS name of at most {_LONGEST_DOMAIN} characters"
    if domain.endswith("kubernetes.io") or domain.startswith("requests."):
        return "Kubernetes reserves that domain; use another"
    if len(part) > _LONGEST_PART:
        return f"the part after / has {len(part)} characters; shorten it to {_LONGEST_PART}"
    if not re.fullmatch(r"[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?", part):
        return 'use letters, digits, "-", "_" and ".", with a letter or digit at each end'
    return None


def template(text: str, *placeholders: str) -> str:
    """A checked name with its domain, in which `placeholders` may stand."""
    name = re.sub(_PLACEHOLDER, lambda match: match[0].lower(), with_domain(text))
    for placeholder in re.findall(_PLACEHOLDER, name):
        if placeholder not in placeholders:
            allowed = ", ".join(f"{{{known}}}" for known in placeholders) or "none"
            raise Invalid(f"unknown placeholder {quoted('{' + placeholder + '}')}; allowed here: {allowed}")
    domain, _, part = name.partition("/")
    if problem := name_problem(f"{domain}/{re.sub(_PLACEHOLDER, 'x', part)}"):
        raise Invalid(f"{quoted(text)} is not a resource name: {problem}")
    return name


def template_pattern(*placeholders: str) -> str:
    """What `template` takes, as a regular expression for the JSON Schema. It leaves out the lengths."""
    placeholder = "".join(rf"|\{{{word}\}}" for word in placeholders)
    end = f"([A-Za-z0-9]{placeholder})"
    return rf"^({_LABEL}(\.{_LABEL})*/)?{end}(([-A-Za-z0-9_.]{placeholder})*{end})?$"


@lru_cache(maxsize=1024)
def render(name: str, product: str, profile: str = "") -> str:
    domain, _, part = name.partition("/")
    part = part.format(
        product=product_name(product), model=model_name(product), profile=profile.replace("+", ".")
    )
    return f"{domain}/{part[:_LONGEST_PART].strip('-_.')}"


def product_name(product: str) -> str:
    """`NVIDIA A100-SXM4-40GB` gives `a100-sxm4-40gb`."""
    words = _words(product)
    return "-".join(words[1:] if words[:1] == ["nvidia"] else words) or "unknown"


def model_name(product: str) -> str:
    """`NVIDIA A100-SXM4-40GB` gives `a100`, and `GeForce GTX 1080 Ti` gives `gtx1080-ti`."""
    model = "-".join(word for word in _words(product) if not re.fullmatch(_NOT_THE_MODEL, word))
    return re.sub(r"\b(rtx|gtx|gts|gt|mx)-(?=\d)", r"\1", model) or product_name(product)


def _words(product: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", product.lower())
