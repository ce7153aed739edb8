"""This module holds the annotations with which a pod lists its models, and is told which one it got."""

from contextlib import suppress

import msgspec

from nvdp.config import names
from nvdp.kube.objects import Metadata

MODELS = "nvdp.local/models"  # the pod's own: the models that it accepts, the best first
ACCOUNT = "nvdp.local/default-gpu"  # for people: what it was given, and why not the earlier models
GIVEN = "nvdp.local/given"  # for nvdp: a Given, as JSON
_MOST_MODELS = 32


class Given(msgspec.Struct, frozen=True):
    version: int = 1
    models: dict[str, str] = {}  # each chosen model, with the name that the pod had asked for
    request: str = ""  # the admission request's UID, by which the controller knows the pod when it sees it


def listed_models(metadata: Metadata) -> list[str]:
    words = metadata.annotations.get(MODELS, "").replace(",", " ").split()[:_MOST_MODELS]
    return list(dict.fromkeys(names.with_domain(word.strip("\"'[]").lower()[:317]) for word in words))


def given(metadata: Metadata) -> Given:
    """Anyone who makes a pod can write the annotation, so one that cannot be read counts as absent."""
    if GIVEN in metadata.annotations:
        with suppress(ValueError, RecursionError):
            record = msgspec.json.decode(metadata.annotations[GIVEN], type=Given)
            if record.version == 1:
                return record
    return Given()
