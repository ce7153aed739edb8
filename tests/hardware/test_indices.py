"""An index keeps meaning one card, whatever happens to the driver's list."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvdp.hardware.driver.indices import assign


@pytest.mark.parametrize(
    ("known", "listed", "indices"),
    [
        ("", "a?c", [0, 1, 2]),
        ("abcd", "bcd", [1, 2, 3]),
        ("abcd", "b?", [1, 2]),
        ("abcd", "?cd", [0, 2, 3]),
        ("a?c", "abc", [0, 1, 2]),
        ("??c", "?bc", [0, 1, 2]),
        ("a?", "b", [1]),
        ("ab", "xab", [2, 0, 1]),
        ("abx", "?ab", [2, 0, 1]),
        ("ab", "ax", [0, 2]),
        ("?b", "bx", [1, 2]),
    ],
)
def test_gpus_are_placed_by_uuid_or_else_between_their_neighbours(known, listed, indices):
    """Each letter is a UUID, and ? is a GPU that does not answer."""

    def uuids(letters):
        return [None if letter == "?" else letter for letter in letters]

    assert assign(dict(enumerate(uuids(known))), uuids(listed)) == indices


@given(st.lists(st.lists(st.tuples(st.sampled_from("abcdef"), st.booleans()), unique_by=lambda gpu: gpu[0])))
def test_no_index_is_given_twice_or_to_another_card(history):
    known = {}
    for gpus in history:
        listed = [uuid if answers else None for uuid, answers in gpus]
        indices = assign(known, listed)
        assert len(set(indices)) == len(listed)
        for index, uuid in zip(indices, listed, strict=True):
            assert (
                uuid is None
                or known.get(index) == uuid
                or (not known.get(index) and uuid not in known.values())
            )
            known[index] = uuid or known.get(index)
