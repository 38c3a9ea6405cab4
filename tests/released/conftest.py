import pytest

from .repositories import tiny_repositories


@pytest.fixture(scope="session")
def repositories():
    return tiny_repositories()
