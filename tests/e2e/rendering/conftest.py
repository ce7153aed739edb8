import pytest


@pytest.fixture
def plugin():
    """There is no node to clear up."""
