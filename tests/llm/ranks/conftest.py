import pytest

pytest.importorskip("torch.distributed")


@pytest.fixture(autouse=True)
def stored_plans(monkeypatch, recalled):
    """These tests make many generators of one model."""
    monkeypatch.setattr("fusewright.session.stored_plans.recalled", recalled)
