"""The generated files say what the code declares."""

import re
from collections import Counter

import pytest

from tests import PROJECT
from tools import reference


@pytest.mark.parametrize("name", reference.FILES)
def test_generated_file_is_current(name):
    assert (PROJECT / name).read_text() == reference.FILES[name](), "run `make reference`"


def test_each_reason_has_a_code_of_its_own_and_advice():
    reasons = reference.reason_types()
    assert [code for code, count in Counter(reason.code for reason in reasons).items() if count > 1] == []
    assert [reason.code for reason in reasons if not re.fullmatch(r"[A-Z][A-Za-z0-9]+", reason.code)] == []
    assert [reason.code for reason in reasons if not reason.advice.endswith(".")] == []


def test_no_declared_reason_is_missing_from_the_page():
    sources = "".join(path.read_text() for path in PROJECT.glob("nvdp/**/*.py"))
    declared = set(re.findall(r'ReasonType\(\s*"(\w+)"', sources))
    assert declared == set(re.findall(r"(?m)^### (\w+)", reference.reasons_page()))
