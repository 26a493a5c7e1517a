"""Against a real Ray instance, which the package starts on loopback."""

import os
import signal
from ipaddress import ip_address

import psutil
import pytest
import torch
from toys import Lamps, lamp_policy

import adversarial_gym as ag
from adversarial_gym.adversaries import ray_collection
from adversarial_gym.runtime.remote import ray_connection


@pytest.fixture(scope="module", autouse=True)
def processes():
    before = set(psutil.Process().children(recursive=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        with ray_connection(2):
            yield set(psutil.Process().children(recursive=True)) - before


def test_the_private_instance_keeps_to_loopback_and_has_no_dashboard(processes):
    running = [process for process in processes if process.is_running()]
    sockets = [each for process in running for each in process.net_connections()]
    assert any(each.status == psutil.CONN_LISTEN for each in sockets)
    for each in sockets:
        address = ip_address(each.laddr.ip)
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, each
    commands = [word for process in running for word in process.cmdline()]
    assert not any(word.endswith("dashboard.py") for word in commands)


def test_an_audit_on_ray_gives_the_same_results_though_a_worker_is_killed(tmp_path):
    parent, marker = os.getpid(), tmp_path / "killed"

    def policy(observation):
        if os.getpid() != parent and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return lamp_policy(observation)

    options = {"episodes": 2, "attacks": [], "epsilons": [8 / 255], "progress": False}
    here = ag.audit(Lamps, policy, workers=0, **options)
    on_ray = ag.audit(Lamps, policy, workers=2, ray=True, **options)
    assert marker.exists()
    assert on_ray.findings == here.findings


def test_seba_learns_the_same_from_one_ray_collector_and_from_two(monkeypatch):
    monkeypatch.setattr(ray_collection, "_LONGEST_PIECE", 40)
    options = {"env_steps": 800, "victim_queries": 8_000}
    options["config"] = ag.SEBAConfig(rounds=3, discriminator=False)
    one, two = (
        ag.train_seba(Lamps, lamp_policy, ray_collectors=count, progress=False, **options)
        for count in (1, 2)
    )
    torch.testing.assert_close(one._network.state_dict(), two._network.state_dict(), rtol=0, atol=0)
    assert 700 < one.training["spent"]["env_steps"] <= 800
    assert ag.evaluate(Lamps, lamp_policy, one, episodes=3).mean < 12  # 20 unattacked
