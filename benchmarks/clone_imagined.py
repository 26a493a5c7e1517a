"""Whether a world model's frames can stand in for real ones when the walker is cloned.

Each clone has the same queries, and plays five real episodes at 8/255.
"""

from functools import partial

import third_party

import adversarial_gym as ag

FEW, MANY, QUERIES = 600, 3_000, 24_000
make_env = partial(ag.make_dmc, "walker", "walk", render_quality="fast")
agent = ag.Victim(third_party.drq("walker-walk").batched_policy, batched=True)

config = ag.WorldModelConfig(tokenizer_updates=1_000, transformer_updates=600)
model = ag.train_world_model(make_env, agent, env_steps=FEW, config=config, progress=False)
sources = {
    f"{FEW} real steps": (make_env, FEW),
    f"{MANY} imagined from {FEW}": (partial(ag.WorldModelEnv, model), MANY),
    f"{MANY} real steps": (make_env, MANY),
}
for name, (source, steps) in sources.items():
    budgets = {"env_steps": steps, "victim_queries": QUERIES}
    clone = ag.train_adversary("clone", source, agent, **budgets, progress=False)
    result = ag.evaluate(make_env, agent, clone, episodes=5, seed=300, workers=0)
    print(f"{name}: {result.mean:.0f} ± {result.std:.0f}", flush=True)
