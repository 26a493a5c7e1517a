"""A library is a library wherever it is installed, and its objects are left alone."""

import importlib
import logging
import sys
from itertools import count

import pytest
from toys import Lamps, lamp_policy

import adversarial_gym as ag
from adversarial_gym.victims.inspection.ownership import is_users

SOURCE = """
import functools
CALLS = []

def logged(function):
    @functools.wraps(function)
    def call(observation):
        CALLS.append(1)
        return function(observation)
    return call
"""
NUMBERS = count()


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(folder, record=False, origin=None, namespace=False):
        name, home = f"installed_{next(NUMBERS)}", tmp_path / folder
        (home / name).mkdir(parents=True)
        (home / name / "core.py").write_text(SOURCE)
        if not namespace:
            (home / name / "__init__.py").touch()
        if record:
            (info := home / f"{name}-1.dist-info").mkdir()
            (info / "RECORD").write_text(f"{name}/core.py,,\n")
        if origin:
            (info / "direct_url.json").write_text(origin)
        monkeypatch.syspath_prepend(home)
        monkeypatch.setitem(sys.modules, f"{name}.core", importlib.import_module(f"{name}.core"))
        return sys.modules[f"{name}.core"]

    return install


@pytest.mark.parametrize(
    ("place", "users"),
    [
        ({"folder": "conda/site-packages"}, False),
        ({"folder": "usr/dist-packages"}, False),
        ({"folder": "target", "record": True}, False),
        ({"folder": "target", "record": True, "namespace": True}, False),
        ({"folder": "site-packages", "record": True, "origin": '{"vcs_info": {}}'}, False),
        ({"folder": "site-packages", "record": True, "origin": '{"dir_info": {}}'}, True),
        ({"folder": "checkout"}, True),
    ],
)
def test_whose_a_module_is(install, place, users):
    assert is_users(install(**place).__name__) == users


def test_a_librarys_global_is_not_put_back_even_where_the_agent_holds_it(install):
    library, asked = install("target", record=True), []
    calls, logger = library.CALLS, logging.getLogger("agent")

    @library.logged
    def policy(observation):
        logger.debug("%d calls", len(calls))
        asked.append(1)
        return lamp_policy(observation)

    assert ag.evaluate(Lamps, policy, episodes=1).mean == len(asked) == 20
    assert len(calls) > 100  # the search for memory made the others
