import pytest


@pytest.fixture(autouse=True)
def on_the_plain_cpu(request, monkeypatch):
    """Tests of plain PyTorch kernels run as they do for users: not on the interpreter's device."""
    if not request.node.get_closest_marker("triton"):
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
