"""From a state teacher to a pixel agent, by rounds of DAgger, and then critics for that agent."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import gymnasium as gym
import torch

from adversarial_gym.learning.critics import STEP_KEYS, fit_critics
from adversarial_gym.learning.loop import Metrics, RunOptions, Trainer, average
from adversarial_gym.learning.replay import Replay
from adversarial_gym.recipes.distillation.dagger import Dagger, DaggerConfig
from adversarial_gym.recipes.distillation.teacher import Teacher
from adversarial_gym.recipes.networks import DrQNetwork
from adversarial_gym.recipes.storage import load_network
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.runtime.stored_files import PathLike
from adversarial_gym.spaces.descriptions import EnvSpaces


def distil(
    make_env: Callable[[str], gym.Env],
    teacher: Teacher,
    config: DaggerConfig,
    options: RunOptions,
    *,
    further: Sequence[Mapping[str, Any]] = (),
    encoder_from: PathLike | None = None,
) -> tuple[DrQNetwork, EnvSpaces]:
    """`make_env` takes a render quality, and gives a uint8 CHW env with a `state` attribute.

    Each entry of `further` is another stage, and holds the settings that differ in it.
    """
    stages = [config, *(replace(config, **changes) for changes in further)]
    settings = {**asdict(config), "further": further, "seed": options.seed}
    with (
        closing(make_env("fast")) as fast_env,
        closing(make_env("default")) as default_env,
        options.open("distillation", settings) as folder,
        seeded_globals(derive_seed(options.seed, "student")),
    ):
        spaces = EnvSpaces.of(fast_env)
        dagger = Dagger(DrQNetwork(spaces.layout.shape, spaces.codec.size), teacher, config)
        if encoder_from is not None:
            dagger.borrow_encoder(load_network(encoder_from)[0])
        trainer = _Trainer(dagger, stages, (fast_env, default_env), folder, options.seed)
        trainer.train("student", options.progress)
        network = dagger.export()
        with torch.no_grad():
            images = (
                trainer.replay.take(p, "image")["image"]
                for p in torch.arange(len(trainer.replay)).split(32)
            )
            features = torch.cat([network.features(each / 255) for each in images])
            own_actions = network.act(features)
        steps = trainer.replay.take(torch.arange(len(features)), *STEP_KEYS)
        error = fit_critics(
            network.critics, features, own_actions, steps, config.critic_updates, config.discount
        )
        folder.log({"td_error": error})
    return network, spaces


class _Trainer(Trainer):
    replay: Replay

    def __init__(
        self,
        dagger: Dagger,
        stages: Sequence[DaggerConfig],
        envs: tuple[gym.Env, gym.Env],
        folder: RunDirectory,
        seed: int,
    ) -> None:
        self._rounds = [(stage, done) for stage in stages for done in range(stage.rounds)]
        super().__init__(folder, seed, len(self._rounds))
        self.networks, self._envs = dagger, envs
        self.replay = Replay(dagger.config.replay_steps, folder)

    def train_round(self) -> Metrics:
        dagger, index, (stage, done) = self.networks, self.done, self._rounds[self.done]
        env = self._envs[(index + 1) % stage.default_render_every == 0]
        teacher_share, count = 1 - index / dagger.config.teacher_rounds, stage.episodes_per_round
        episodes = [
            dagger.collect(env, derive_seed(self.seed, "episode", number), teacher_share, stage)
            for number in range(index * count, (index + 1) * count)
        ]
        steps = {key: torch.cat([each[key] for each in episodes]) for key in episodes[0]}
        self.replay.extend(steps)
        # Few updates at first, or the student memorises its first few episodes.
        updates = max(1, round(stage.updates_per_round * min(1, (index + 1) / 10)))
        losses = average(
            dagger.update(self.replay, stage, (done + update / updates) / stage.rounds)
            for update in range(updates)
        )
        played = {"return": steps["reward"].sum().item(), "steps": len(steps["reward"])}
        return {"round": index, **losses, **played}
