import pytest

from adversarial_gym.hardening.proof import Proof


@pytest.fixture
def no_proof(monkeypatch):
    """On a toy, the proof takes twice as long as the training."""
    empty = Proof([], {"mean": 0, "std": 0, "returns": []}, [])
    monkeypatch.setattr("adversarial_gym.hardening.run.prove", lambda *_: empty)
