"""This module matches hardware for a config: by a pattern over names, or by a device's own address."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from nvdp.config.fields import Invalid
from nvdp.model import Unit
from nvdp.support.errors import quoted

HIGHEST_INDEX = 255
LONGEST_PATTERN = 256  # NVML allows a product name 96 characters


def _fold(text: str) -> str:
    return re.sub(r"[\s_-]+", " ", text.lower()).strip()


def glob(pattern: str, text: str) -> bool:
    """A match of the whole text in which only * is special, since product names may hold brackets."""
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


@lru_cache(maxsize=4096)
def _matches(pattern: str, name: str) -> bool:
    # The gpu.product label drops punctuation from the name and may add -SHARED.
    spellings = {_fold(name), _fold(re.sub(r"[^\w .-]", "", name))}
    spellings |= {spelling.removeprefix("nvidia ") for spelling in spellings}
    patterns = {_fold(pattern), _fold(pattern).removesuffix(" shared")}
    return any(glob(wanted, spelling) for wanted in patterns for spelling in spellings)


@dataclass(frozen=True)
class Pattern:
    text: str

    def matches(self, name: str) -> bool:
        return _matches(self.text, name)

    def covers(self, other: "Pattern") -> bool:
        """Whether this matches everything that `other` does."""
        return glob(_fold(self.text), _fold(other.text))

    def selects(self, unit: Unit) -> bool:
        return unit.gpu is not None and self.matches(unit.gpu.product)

    def selects_slice(self, unit: Unit) -> bool:
        if unit.slice is None:
            return False
        names_the_product = "mig " in _fold(self.text)
        return self.matches(unit.product if names_the_product else unit.slice.profile)


@dataclass(frozen=True)
class Address:
    """An index, a UUID or a PCI address. A GPU's address takes in its slices."""

    text: str

    def selects(self, unit: Unit) -> bool:
        if unit.gpu is None:
            return False
        own = (unit.index, unit.uuid.lower(), str(unit.gpu.index), unit.gpu.uuid.lower(), unit.gpu.pci)
        return self.text in own


def pci_address(text: str) -> str | None:
    """As sysfs spells it: lower case, with a domain of at least four digits."""
    match = re.fullmatch(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", text.lower())
    return f"{int(match[1] or '0', 16):04x}:{match[2]}" if match else None


def _address(text: str) -> Address | None:
    if re.fullmatch(r"[0-9]{1,9}(:[0-9]{1,9})?", text):
        numbers = [int(number) for number in text.split(":")]
        if max(numbers) > HIGHEST_INDEX:
            raise Invalid(f'{text} is too high for an index; a pattern for that model is "*{text}*"')
        return Address(":".join(map(str, numbers)))
    if re.fullmatch(r"(gpu|mig)-(gpu-)?[0-9a-f][0-9a-f/-]*", text.lower()):
        return Address(text.lower())
    pci = pci_address(text)
    return Address(pci) if pci else None


def address(text: str) -> Address:
    if parsed := _address(text):
        return parsed
    raise Invalid(f"{quoted(text)} is not an index (0, or 0:1 for a slice), a UUID or a PCI address")


def pattern(text: str) -> Pattern:
    if not text:
        raise Invalid('the pattern is empty; "*" matches everything')
    if len(text) > LONGEST_PATTERN:
        raise Invalid(f"the pattern has {len(text)} characters; shorten it to {LONGEST_PATTERN}")
    return Pattern(text)


def address_or_pattern(text: str) -> Address | Pattern:
    return _address(text) or pattern(text)
