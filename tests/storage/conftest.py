import pytest

from tests.support import buckets


@pytest.fixture(scope="session")
def azure_endpoint():
    if not buckets.find_tool("azurite-blob"):
        pytest.skip("Azurite is not installed")
    with buckets.azure_server() as endpoint:
        yield endpoint


@pytest.fixture
def azure(azure_endpoint):
    """An empty folder in a container."""
    return buckets.azure_prefix(azure_endpoint)
