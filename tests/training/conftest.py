import pytest

from tests.support.runs import Where


@pytest.fixture(
    params=[
        "folder",
        pytest.param("bucket", marks=pytest.mark.bucket),
        pytest.param("tiers", marks=pytest.mark.processes),
    ]
)
def where(request, path):
    """An empty run, in each kind of place."""
    if request.param == "folder":
        return Where(str(path), {})
    if request.param == "bucket":
        s3 = request.getfixturevalue("s3")
        return Where(s3 / "run", {"storage_options": s3.options})
    service = request.getfixturevalue("service")
    service.start()
    return Where("run", {"tiers": service.url})
