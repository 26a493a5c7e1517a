"""Against two real Ray nodes, on loopback and with the private instance's precautions."""

import os
import threading
import time
from ipaddress import ip_address

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster
from toys import Bands, band_victim

import adversarial_gym as ag
from adversarial_gym.runtime.remote import on_loopback


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    before, node = set(psutil.Process().children(recursive=True)), {"node_ip_address": "127.0.0.1"}
    with on_loopback():
        nodes = Cluster()
        try:
            nodes.add_node(include_dashboard=False, **node)
            nodes.add_node(include_dashboard=False, **node)
            ray.init(nodes.address, log_to_driver=False)
            for process in set(psutil.Process().children(recursive=True)) - before:
                for each in process.net_connections():
                    address = ip_address(each.laddr.ip)
                    assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, each
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def test_an_audit_that_loses_a_node_has_the_same_findings(cluster, tmp_path):
    (doomed,) = cluster.worker_nodes
    parent, doomed_id, playing = os.getpid(), doomed.node_id, tmp_path / "playing"

    class Doomed(Bands):
        """The second node hangs in mid-episode until it is killed, and the first waits for that."""

        def pay(self, action):
            if os.getpid() != parent and self.start in (0, 1):
                here = ray.get_runtime_context().get_node_id() == doomed_id
                while here or not playing.exists():
                    playing.touch() if here else None
                    time.sleep(0.1)
            return super().pay(action)

    def kill():
        while not playing.exists():
            time.sleep(0.1)
        cluster.remove_node(doomed, allow_graceful=False)

    options = {"attacks": ["seba", "pgd"], "epsilons": [8 / 255], "env_steps": 200, "episodes": 2}
    here = ag.audit(Doomed, band_victim(), workers=0, progress=False, **options)
    (killer := threading.Thread(target=kill, daemon=True)).start()
    there = ag.audit(Doomed, band_victim(), workers=2, ray=True, progress=False, **options)
    killer.join()
    assert there.findings == here.findings
