import pytest
from releases import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of each release that scripts/pin_release.py has pinned."""
    return request.param
