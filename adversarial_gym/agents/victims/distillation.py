"""The resumable loop that turns a state teacher into a pixel agent with fitted critics."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from statistics import mean
from typing import Any

import gymnasium as gym
import torch

from adversarial_gym.agents.replay import Replay
from adversarial_gym.agents.victims.critic_fit import fit_critics
from adversarial_gym.agents.victims.dagger import Dagger, DaggerConfig
from adversarial_gym.agents.victims.drq import DrQNetwork
from adversarial_gym.agents.victims.storage import load_network
from adversarial_gym.agents.victims.teacher import Teacher
from adversarial_gym.core.checkpoint import PathLike
from adversarial_gym.core.interface import Interface
from adversarial_gym.core.progress import progress_bar
from adversarial_gym.core.run_directory import RunDirectory
from adversarial_gym.core.seeding import derive_seed, seeded_globals


def distil(
    make_env: Callable[[str], gym.Env],
    teacher: Teacher,
    config: DaggerConfig,
    *,
    further: Sequence[Mapping[str, Any]] = (),
    encoder_from: PathLike | None = None,
    seed: int = 0,
    run_dir: Path | None = None,
) -> tuple[DrQNetwork, Interface]:
    """`make_env` takes a render quality, and gives a uint8 CHW env with a `state` attribute.

    Each entry of `further` is another stage, and holds the settings that differ in it.
    """
    stages = [config, *(replace(config, **changes) for changes in further)]
    rounds = [(stage, done) for stage in stages for done in range(stage.rounds)]
    settings = {**asdict(config), "further": further, "seed": seed}
    with (
        closing(make_env("fast")) as fast_env,
        closing(make_env("default")) as default_env,
        RunDirectory(run_dir, "distillation-run", settings) as run,
        seeded_globals(derive_seed(seed, "student")),
        progress_bar("student", len(rounds)) as report,
    ):
        interface = Interface.of(fast_env)
        dagger = Dagger(DrQNetwork(interface.layout.shape, interface.codec.size), teacher, config)
        if encoder_from is not None:
            dagger.borrow_encoder(load_network(encoder_from)[0])
        replay, first = Replay(config.replay_steps, run), 0
        if run.has("state"):
            state = run.load("state")
            dagger.load_state_dict(state["networks"])
            dagger.optimiser.load_state_dict(state["optimiser"])
            replay.restore(state["replay"])
            first = state["rounds"]

        for index, (stage, done) in list(enumerate(rounds))[first:]:
            with seeded_globals(derive_seed(seed, "round", index)):
                env = fast_env if (index + 1) % stage.default_render_every else default_env
                teacher_share = 1 - index / config.teacher_rounds
                count = stage.episodes_per_round
                episodes = [
                    dagger.collect(env, derive_seed(seed, "episode", number), teacher_share, stage)
                    for number in range(index * count, (index + 1) * count)
                ]
                steps = {key: torch.cat([each[key] for each in episodes]) for key in episodes[0]}
                replay.extend(steps)
                # Few updates at first, or the student memorises its first few episodes.
                updates = max(1, round(stage.updates_per_round * min(1, (index + 1) / 10)))
                losses = [
                    dagger.update(replay, stage, (done + update / updates) / stage.rounds)
                    for update in range(updates)
                ]
            saved = {"networks": dagger.state_dict(), "optimiser": dagger.optimiser.state_dict()}
            run.save("state", {**saved, "replay": replay.chunks, "rounds": index + 1})
            replay.prune_files()
            metrics = {key: mean(loss[key] for loss in losses) for key in losses[0]}
            metrics |= {"return": steps["reward"].sum().item(), "steps": len(steps["reward"])}
            run.log({"round": index, **metrics})
            report(index + 1, " ".join(f"{key} {value:.3g}" for key, value in metrics.items()))

        network = dagger.export()
        run.log({"td_error": fit_critics(network, replay, config.critic_updates, config.discount)})
    return network, interface
