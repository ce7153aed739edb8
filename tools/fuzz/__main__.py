"""This runs atheris on each target in turn, in a process of its own, since libFuzzer never returns.

    python -m tools.fuzz [TARGET...] [-max_total_time=SECONDS] [other flags of libFuzzer]

The time is shared among the targets. A failing input is left in the folder that libFuzzer names.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["nvdp"]):
    from tools.fuzz import mutation
    from tools.fuzz.targets import TARGETS, WORDS

TIME_FLAG = "-max_total_time="


def fuzz(name: str, flags: list[str]) -> None:
    target = TARGETS[name]
    folder = Path(tempfile.mkdtemp(prefix=f"nvdp-fuzz-{name}-"))
    corpus = folder / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in WORDS))
    parts = mutation.parts_of(target.seeds)

    def mutate(data: bytes, most_bytes: int, seed: int) -> bytes:
        chance = random.Random(seed)
        changed = mutation.change_one_value(data, parts, chance) if chance.random() < 0.7 else None
        return changed if changed and len(changed) <= most_bytes else bytes(atheris.Mutate(data, most_bytes))

    own_flags = [f"-dict={folder}/words", f"-artifact_prefix={folder}/", "-timeout=10", "-max_len=16384"]
    atheris.Setup([name, *own_flags, *flags, str(corpus)], target.read, custom_mutator=mutate)
    atheris.Fuzz()


def main() -> None:
    flags = [argument for argument in sys.argv[1:] if argument.startswith("-")]
    names = [argument for argument in sys.argv[1:] if argument not in flags] or list(TARGETS)
    if unknown := set(names) - TARGETS.keys():
        sys.exit(f"no target {', '.join(sorted(unknown))}; the targets are {', '.join(TARGETS)}")
    if len(names) == 1:
        fuzz(names[0], flags)
    seconds = next((int(flag.removeprefix(TIME_FLAG)) for flag in flags if flag.startswith(TIME_FLAG)), 180)
    share = f"{TIME_FLAG}{max(seconds // len(names), 1)}"
    failed = [
        name
        for name in names
        if subprocess.run([sys.executable, "-m", "tools.fuzz", name, *flags, share]).returncode
    ]
    print(f"{len(names) - len(failed)} of {len(names)} targets are clean", *failed, sep="; failed: ")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
