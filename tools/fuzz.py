"""`make fuzz`: any bytes are a config or an InputError, and any config gives a plan."""

import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

from tests import PROJECT

with atheris.instrument_imports(include=["nvdp"]):
    from nvdp.config import reader
    from nvdp.hardware import catalog
    from nvdp.planning.plan import check
    from nvdp.support.errors import InputError
    from tests.support.configs import ALL_KEYS

NODE = catalog.load("a100-t4")
WRAPPED = [
    "kind: ConfigMap\ndata:\n  a: |\n    version: v1\n",
    "config: {default: a, map: {a: &a {}, b: *a}}",
]


def read(data):
    with suppress(InputError):
        check(reader.read_text(data), NODE)


def main():
    corpus = Path(tempfile.mkdtemp(prefix="nvdp-fuzz-"))
    for example in (*PROJECT.glob("config/*.yaml"), PROJECT / "tests/fixtures/every-key.yaml"):
        shutil.copy(example, corpus)
    for number, text in enumerate(WRAPPED):
        (corpus / f"wrapped-{number}").write_text(text)
    (corpus / "words").write_text("".join(f'"{word}"\n' for word in ALL_KEYS))
    flags = [f"-dict={corpus}/words", f"-artifact_prefix={corpus}/", "-timeout=5"]
    atheris.Setup([*sys.argv, *flags, str(corpus)], read)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
