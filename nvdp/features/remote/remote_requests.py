"""This module holds the annotations that carry a command to one node's daemon, and says what each needs next.

Every request has an ID of its own in its key, so two people's requests never meet. The daemon takes one by
replacing it with an empty answer in a single write. So a request is carried out at most once, and a sender
who removes a request that has no answer knows that it never will be.
"""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

import msgspec

REQUEST_PREFIX = "nvdp.local/request-"
ANSWER_PREFIX = "nvdp.local/answer-"
TAKEN = ""  # the answer while the daemon works
VERSION = 1
LIFE_SECONDS = 60.0  # of a request, and of an answer that nobody collects
MOST_ANSWER_BYTES = 96 << 10  # all of a Node's annotations share 256 KiB


class RemoteRequest(msgspec.Struct, rename="camel"):
    version: int
    sent_at: float = 0.0  # in Unix time, by the sender's clock
    request: msgspec.Raw = msgspec.Raw(b"null")  # as the control socket takes it


class NewRequest(NamedTuple):
    id: str
    line: bytes = b""
    refusal: str | None = None  # why it is answered without being carried out


class RemoteStep(NamedTuple):
    answers_seen_at: dict[str, float]  # by key; the state for the next step
    new: list[NewRequest]
    leftovers: list[str]  # the keys to remove
    due_at: float


def encode(line: bytes, unix_time: float) -> str:
    return msgspec.json.encode(RemoteRequest(VERSION, round(unix_time), msgspec.Raw(line))).decode()


def is_remote_key(key: str) -> bool:
    return key.startswith((REQUEST_PREFIX, ANSWER_PREFIX))


def step(
    answers_seen_at: Mapping[str, float], annotations: Mapping[str, str], now: float, unix_time: float
) -> RemoteStep:
    seen_at = {key: answers_seen_at.get(key, now) for key in annotations if key.startswith(ANSWER_PREFIX)}
    leftovers = [key for key, at in seen_at.items() if now >= at + LIFE_SECONDS]
    new = []
    for key, text in annotations.items():
        if key.startswith(REQUEST_PREFIX):
            request_id = key.removeprefix(REQUEST_PREFIX)
            if ANSWER_PREFIX + request_id in annotations:
                leftovers.append(key)  # it was taken, and someone has written it again
            else:
                new.append(_read(request_id, text, unix_time))
    due_at = min((at + LIFE_SECONDS for key, at in seen_at.items() if key not in leftovers), default=inf)
    return RemoteStep(seen_at, new, leftovers, due_at)


def _read(request_id: str, text: str, unix_time: float) -> NewRequest:
    try:
        remote = msgspec.json.decode(text, type=RemoteRequest)
    except (ValueError, RecursionError):
        remote = None
    if remote is None or remote.version != VERSION:
        refusal = "the daemon cannot read this request; use the nvdp of its own version"
        return NewRequest(request_id, refusal=refusal)
    age = unix_time - remote.sent_at
    if abs(age) > LIFE_SECONDS:
        when = f"{age:.0f} s old" if age > 0 else f"dated {-age:.0f} s ahead"
        refusal = f"the request has expired: by the node's clock it is {when}; check both machines' clocks"
        return NewRequest(request_id, refusal=refusal)
    return NewRequest(request_id, bytes(remote.request))
