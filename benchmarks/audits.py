"""The default audit of an agent that this project did not train, with its time.

    python audits.py AGENT [THREAT] [WORKERS] [OUT]

AGENT is `walker`, `cheetah`, `finger` or `pong` from `third_party.py`, or `plain`, `radial` or
`adversarial` from `fruitbot.py`. With `-actions` after its name, it gives nothing else.
With 0 workers, the CPU time is that of the whole audit.
"""

import sys
import time
from functools import partial
from importlib import import_module

import third_party

import adversarial_gym as ag


def env_and_agent(name):
    if name.endswith("-actions"):
        make_env, agent = env_and_agent(name.removesuffix("-actions"))
        return make_env, ag.Victim(agent.batched_policy, batched=True)
    if name == "pong":
        return partial(ag.make_atari, "pong"), third_party.pong
    if task := next((each for each in third_party.DRQ_AGENTS if each.startswith(name)), None):
        return partial(ag.make_dmc, *task.split("-"), render_quality="fast"), third_party.drq(task)
    fruitbot = import_module("fruitbot")
    return fruitbot.FruitBot, getattr(fruitbot, name)


if __name__ == "__main__":
    name, threat, workers, out = [
        *sys.argv[1:],
        *(None, "observation", None, None)[len(sys.argv) - 1 :],
    ]
    began = time.perf_counter(), time.process_time()
    report = ag.audit(*env_and_agent(name), threat=threat, workers=workers and int(workers))
    seconds = time.perf_counter() - began[0], time.process_time() - began[1]
    print(report, "{:.0f} s, and {:.0f} s of this process's CPU".format(*seconds), sep="\n")
    print(report.findings["work"]["spent"])
    if out:
        report.save(out)
