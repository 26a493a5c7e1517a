"""Clone a Meta-World expert into a small policy that plans eight actions a look, and audit it.

It needs `pip install --no-deps metaworld`, whose own pin of MuJoCo is older than it needs.
"""

import warnings

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import adversarial_gym as ag

TASK, SIZE, CHUNK, LONGEST = "coffee-button-v3", 64, 8, 80
CAMERA_EVERY = 4  # steps. The arm runs at 80 Hz and the camera at 20, as drawing is the slow part
FIRST_LESSON = 10**6  # the seed of the first demonstration, far from those that judge the policy
SCENE = ["light", *(f"camera_{each}" for each in ("offset", "distance", "tilt", "roll", "fov"))]


class CoffeeButton(gym.Wrapper):
    """Press the button of a coffee machine that stands somewhere new in each episode.

    The agent gets a camera above the table and its own hand's position, under LeRobot's names.
    """

    def __init__(self) -> None:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS  # once adversarial_gym has chosen EGL

        camera = {"camera_name": "topview", "width": SIZE, "height": SIZE}
        super().__init__(env := ALL_V3_ENVIRONMENTS[TASK](render_mode="rgb_array", **camera))
        # Meta-World otherwise replays one layout, and draws others from NumPy's global generator.
        env._set_task_called, env._freeze_rand_vec, env.seeded_rand_vec = True, False, True
        # In its own range, the machine's button is found by luck in most episodes.
        env._random_reset_space.low[0], env._random_reset_space.high[0] = -0.3, 0.3
        env.model.vis.quality.offsamples = 0
        env.model.light_castshadow[:], env.model.mat_reflectance[:] = 0, 0
        self.observation_space = gym.spaces.Dict(
            pixels=gym.spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8),
            agent_pos=gym.spaces.Box(-2, 2, (4,), np.float32),
        )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if seed is not None:
            self.env.seed(seed)
        self.state, self._steps = self.env.reset()[0], 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple:
        self.state, reward, _, _, info = self.env.step(action)
        self._steps, done = self._steps + 1, bool(info["success"])
        return self._observe(), reward, done, self._steps == LONGEST, {"is_success": done}

    def _observe(self) -> dict:
        if self._steps % CAMERA_EVERY == 0:
            self._frame = self.env.render()
        return {"pixels": self._frame.copy(), "agent_pos": self.state[:4].astype(np.float32)}


def in_the_dark() -> gym.Env:
    env = CoffeeButton()
    return gym.wrappers.TransformObservation(env, lambda x: x | {"pixels": 0 * x["pixels"]}, None)


def demonstrate(episodes: int) -> dict[str, torch.Tensor]:
    """At each new frame: the last two observations, and the expert's next `CHUNK` actions.

    The expert reads the true state. Its hand shakes, so that it also shows how to recover.
    """
    from metaworld.policies import ENV_POLICY_MAP

    expert, rng, samples = ENV_POLICY_MAP[TASK](), np.random.default_rng(0), []
    with CoffeeButton() as env, warnings.catch_warnings(action="ignore"):  # of its large gains
        for seed in range(FIRST_LESSON, FIRST_LESSON + episodes):
            seen, actions, done = [env.reset(seed=seed)[0]] * 2, [], False
            while not done:
                actions.append(expert.get_action(env.state.copy()).clip(-1, 1))
                observation, _, success, late, _ = env.step(actions[-1] + rng.normal(0, 0.3, 4))
                seen, done = [*seen, observation], success or late
            padded = actions + actions[-1:] * CHUNK
            for step in range(0, len(actions), CAMERA_EVERY):
                last = {key: np.stack([x[key] for x in seen[step : step + 2]]) for key in seen[0]}
                samples.append(last | {"action": np.float32(padded[step : step + CHUNK])})
    return torch.utils.data.default_collate(samples)


class Planner(nn.Module):
    """A batch of observations, in the env's own units, to `(B, CHUNK, 4)` actions."""

    def __init__(self) -> None:
        super().__init__()
        self.eyes = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
            *(nn.Conv2d(32, 32, 4, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 6 * 6, 64)),
            nn.LayerNorm(64),
        )
        self.head = nn.Sequential(
            *(nn.Linear(64 + 4, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()),
            nn.Linear(256, CHUNK * 4),
        )

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        seen = self.eyes(batch["pixels"].permute(0, 3, 1, 2) / 64 - 2)
        hand = 5 * (batch["agent_pos"] - torch.tensor([0, 0.5, 0.2, 1]))
        return self.head(torch.cat([seen, hand], 1)).unflatten(1, (CHUNK, 4))

    @torch.no_grad()
    def plan(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        return self({key: torch.tensor(array) for key, array in batch.items()}).numpy()


def clone(lessons: dict[str, torch.Tensor], updates: int) -> ag.Victim:
    torch.manual_seed(0)
    planner = Planner()
    optimiser = torch.optim.Adam(planner.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=updates)
    for _ in range(updates):
        rows = torch.randint(len(lessons["action"]), (32,))
        planned = planner({key: lessons[key][rows, -1] for key in ("pixels", "agent_pos")})
        optimiser.zero_grad()
        nn.functional.l1_loss(planned, lessons["action"][rows]).backward()
        optimiser.step()
        schedule.step()
    return ag.Victim(planner.plan, network=planner, batched=True, chunk=CHUNK)


if __name__ == "__main__":
    victim = clone(demonstrate(episodes=200), updates=2000)
    for name, make_env in (("clean", CoffeeButton), ("black frames", in_the_dark)):
        print(f"{name}: {ag.evaluate(make_env, victim, episodes=30).success_rate:.0%}")
    print(ag.audit(CoffeeButton, victim, metric="success", time_limit=300))
    print(ag.audit(CoffeeButton, victim, threat="natural", factors=SCENE, time_limit=300))
    print(ag.audit(CoffeeButton, victim, threat="patch", time_limit=300))
