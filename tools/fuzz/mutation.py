"""This module changes a whole value in most inputs, as a changed byte seldom passes the syntax check."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from random import Random
from typing import Any

_AWKWARD = (
    *(None, True, 0, 1, -1, 7, 49, 1.5, 10**6, 10**20, [], {}, [[]], [None]),
    *("", " ", "0", "1", "-1", "7", "999999", "²", "*", "{model}", "{", "a/b/c", "a\nb", "\0", "x" * 300),
)
_Place = tuple[Any, Any]  # a list or mapping, and an index or key of it


def parts_of(seeds: Iterable[bytes]) -> list[Any]:
    """Every key and value of the seeds that are JSON, to put in the place of another."""
    parts: list[Any] = []
    for seed in seeds:
        with suppress(ValueError):
            for parent, key in _places(json.loads(seed)):
                parts += [key, parent[key]]
    return parts


def change_one_value(data: bytes, parts: list[Any], chance: Random) -> bytes | None:
    """None if `data` is not JSON with something in it."""
    try:
        document = json.loads(data)
        parent, key = chance.choice(list(_places(document)))
    except (ValueError, IndexError, RecursionError):
        return None
    alike = [part for part in parts if type(part) is type(parent[key])]
    value = chance.choice(chance.choice([_AWKWARD, parts or _AWKWARD, alike or _AWKWARD]))
    action = chance.choice(["replace", "replace", "remove", "add"])
    if action == "replace":
        parent[key] = value
    elif action == "remove":
        del parent[key]
    elif isinstance(parent, list):
        parent.append(chance.choice([value, parent[key]]))
    else:
        parent[chance.choice([key, *(part for part in parts if isinstance(part, str))])] = value
    return json.dumps(document).encode()


def _places(value: Any) -> Iterator[_Place]:
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])
