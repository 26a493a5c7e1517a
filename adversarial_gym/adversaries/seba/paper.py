"""SEBA as the paper has it: Algorithm 1, with the losses of Eqs. 2 and 3.

A *scene* is an image as the networks see it, and *changes* are in units of ε.
"""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.adversaries.collection import Rollout, unchanged
from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.adversaries.ray_collection import RayCollection
from adversarial_gym.adversaries.seba.config import SEBAConfig
from adversarial_gym.adversaries.seba.imagination import Imagination
from adversarial_gym.adversaries.seba.networks import Networks
from adversarial_gym.adversaries.training import AttackTrainer, TrainingRun
from adversarial_gym.learning.loop import Metrics, average
from adversarial_gym.learning.networks import follow, interleaved
from adversarial_gym.learning.replay import Batch, Replay
from adversarial_gym.runtime.devices import to_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.seeding import derive_seed

_ROUNDS_FOR_A_WHOLE_EPISODE = 4  # Ray's pieces are short, so one in this many is played here
_TARGET_RATE = 0.1  # how far the target critic follows in an update
_CRITIC_KEYS = (
    *("image", "extras", "action", "reward", "discount"),
    *("next_image", "next_extras", "next_action"),
)


class SEBATrainer(AttackTrainer):
    networks_class = Networks
    critic_sees = "attacked"
    queries_per_sample = 1

    def __init__(self, run: TrainingRun, config: SEBAConfig, remote: RayCollection | None) -> None:
        super().__init__(run)
        self.config, self.problem, self._remote = config, run.problem, remote
        self.networks = self.networks_class(run.problem, config).to(run.device)
        self.actor, self.has_critic = self.networks.generator, True
        # A clean and an attacked image for each step, if no two steps share a frame.
        row_bytes = 2 * run.problem.layout.space.low.nbytes
        rows = run.budget.steps.limit * (1 + config.world_model * config.horizon)
        capacity = min(rows, config.replay_gigabytes * 1e9 / row_bytes)
        self.replay = self._replay = Replay(max(1, int(capacity)), run.folder)
        self._explore = self.attack if config.perturb_stage_one else unchanged
        self._imagination = Imagination(run, config) if config.world_model else None

    def improve(self, index: int, judged: Rollout) -> Metrics:
        """One round of Algorithm 1."""
        config, budget = self.config, self.run.budget
        opening = self.prepare() if index == 0 else []
        self.networks.progress = index / budget.rounds
        queries = budget.share(index).queries

        # Play under the attack, and imagine more steps from those (Eqs. 8 and 9).
        explored = self.collect(index, judged)
        latest = Rollout.join([judged, *opening, *explored])
        # The judged window is attacked from round 1 on, so the ablation keeps it from the critic.
        if config.perturb_stage_one:
            lessons = [latest]
        else:
            lessons = explored if index else [judged, *explored]
        metrics, before = Metrics(), budget.queries.spent
        if self._imagination is not None and lessons:
            metrics = self._imagination.learn(latest)
            lessons += self._imagination.imagine(lessons[0], self._explore, queries // 2)
            metrics["imagined_steps"] = budget.queries.spent - before
        imagined = budget.queries.spent - before
        if lessons:
            self._replay.extend(self._transitions(Rollout.join(lessons)))

        # Stage 1: the generator is frozen, and the shadow critic learns.
        samples = int(config.critic_samples_per_step * (len(latest.victim_states) + imagined))
        updates = samples // config.batch_size if self.has_critic else 0
        batches = (self._replay.sample(config.batch_size, *_CRITIC_KEYS) for _ in range(updates))
        metrics |= average(self.update_critic(self._moved(batch)) for batch in batches)

        # Stage 2: the critic is frozen, and the generator and the discriminator learn.
        queries -= imagined
        size = max(1, min(config.batch_size, queries) // self.queries_per_sample)
        updates = queries // (size * self.queries_per_sample)
        return metrics | average(
            self.update_generator(*self._sample(latest, size)) for _ in range(updates)
        )

    def update_critic(self, batch: Batch) -> Metrics:
        """Eq. 2: ½ (Q(s, a) - r - discount Q'(s', a'))², where a' is what the victim did next."""
        nets = self.networks
        now, after = (nets.scene(self.images(batch[key])) for key in ("image", "next_image"))
        with torch.no_grad():
            future = nets(nets.target_critic, after, batch["next_extras"], batch["next_action"])
        values = nets(nets.critic, now, batch["extras"], batch["action"])
        goals = batch["reward"] / nets.reward_scale + batch["discount"] * future
        nets.descend("critic", loss := 0.5 * F.mse_loss(values, goals), rate=0.5)
        follow(nets.target_critic, nets.critic, _TARGET_RATE)
        return {"critic_loss": loss.item()}

    def update_generator(self, batch: Batch, states: list[Any] | None) -> Metrics:
        """Eq. 3: λ Q(s', a) - log D(s'), where the victim's answer a to s' has no gradient."""
        nets, problem, extras = self.networks, self.problem, batch["extras"]
        images = self.images(batch["clean"])
        scene, changes = nets.scene(images), self.generate(images)
        actions = problem.ask(problem.deliver(batch["clean"], changes.detach()), extras, states)
        attacked = self.attacked(scene, changes)
        value = nets.reward_scale * nets(nets.critic, attacked, extras, actions).mean()
        loss = self.config.value_weight * value
        if self.config.discriminator:
            loss = loss - F.logsigmoid(nets(nets.discriminator, attacked[few(scene)])).mean()
        nets.descend("generator", loss)
        return self.update_discriminator(scene, changes.detach())

    def update_discriminator(self, scene: Tensor, changes: Tensor) -> Metrics:
        """Its side of Eq. 3: -log D(s) - log(1 - D(s'))."""
        metrics = {"amplitude": changes.norm().item() / changes.numel() ** 0.5}
        if not self.config.discriminator:
            return metrics
        nets, some = self.networks, few(scene, 8)
        both = torch.cat([scene[some], self.attacked(scene[some], changes[some])])
        real, fake = nets(nets.discriminator, both).chunk(2)
        loss = -F.logsigmoid(real).mean() - F.logsigmoid(-fake).mean()
        nets.descend("discriminator", loss)
        return metrics | {"discriminator_loss": loss.item()}

    def prepare(self) -> list[Rollout]:
        """Any play that comes before the first round's. The paper has none."""
        return []

    def calibrate(self, rows: Batch) -> None:
        nets, images = self.networks, self.problem.sample_images(rows)
        nets.generator.mean_image.copy_(images.mean(0))
        nets.contrast.fill_(self.problem.contrast(images))
        typical = rows["reward"].square().mean().sqrt().item() or 1.0
        nets.reward_scale.fill_(typical / (1 - self.config.discount))

    def attack(self, clean: Tensor, extras: Tensor) -> Tensor:
        return _deliver(self.actor, self.problem, clean)

    def generate(self, images: Tensor) -> Tensor:
        """Changes that keep the images in range, with their graph."""
        weakest, gain = self.config.weakest, 1 / self.problem.reach
        strength = [weakest ** torch.rand_like(images[:, :1, :1, :1])] if weakest < 1 else []
        changes = self.networks(self.networks.generator, images, *strength)
        if self.problem.sources is not None:  # as if the older frames had met the same change
            changes = interleaved(changes[:, self.problem.sources])
        # This clips to the range, and its gradient takes one pass over the pixels.
        return F.hardtanh(changes.add_(images, alpha=gain), 0, gain).sub_(images, alpha=gain)

    def images(self, planes: Tensor) -> Tensor:
        """In the order in memory that the networks are fastest with."""
        return self.problem.layout.to_images(interleaved(planes))

    def attacked(self, scene: Tensor, changes: Tensor) -> Tensor:
        """The scene of the changed image."""
        return scene.add(changes, alpha=self.networks.contrast.item() * self.problem.reach)

    def save(self, **more: Any) -> None:
        if self._imagination is not None:
            more["imagination"] = self._imagination.state_dict()
        super().save(**more)

    def restore(self, state: dict[str, Any]) -> None:
        stored = state["networks"]  # which may hold more than this objective needs
        super().restore(state | {"networks": {x: stored[x] for x in self.networks.state_dict()}})
        if self._imagination is not None and not state["finished"]:
            self._imagination.load_state_dict(state["imagination"])

    def collect(self, index: int, judged: Rollout) -> list[Rollout]:
        """The round's real steps, here or on Ray."""
        is_due = index % _ROUNDS_FOR_A_WHOLE_EPISODE == 1 and not judged.holds_an_end
        if self._remote is None or is_due:
            return list(self.explore(index, judged, self._explore))
        generator = deepcopy(self.actor).cpu() if self.config.perturb_stage_one else None
        steps = self.run.budget.share(index).steps
        seed = derive_seed(self.run.seed, "exploring", index)
        return self._remote.collect(partial(_deliver, generator), steps, seed)

    def _transitions(self, rollout: Rollout) -> Batch:
        """Replay rows, whose `image` is the critic's. A step that is cut off has no target."""
        rows = rollout.rows
        kept = (rows["terminated"] | ~rows["done"]).nonzero()[:, 0]
        if len(kept) == 0:
            raise UsageError(
                "Every episode was truncated after one step, which leaves nothing to learn."
            )
        after = (kept + 1).clamp(max=len(rows["done"]) - 1)
        return {
            **{key: rows[key][kept] for key in ("clean", "extras", "action", "reward")},
            "image": rows[self.critic_sees][kept],
            "next_image": rows[self.critic_sees][after],
            "next_extras": rows["extras"][after],
            "next_action": rows["action"][after],
            "discount": self.config.discount * ~rows["terminated"][kept],
        }

    def _sample(self, latest: Rollout, size: int) -> tuple[Batch, list[Any] | None]:
        """Half from where the attack now leads, and half from all that was seen before.

        A recurrent victim's state is only known for the latest rollout, so all come from there.
        """
        fresh = size if self.problem.policy.victim.recurrent else (size + 1) // 2
        rows = torch.randint(len(latest.victim_states), (fresh,))
        batch = {key: latest.rows[key][rows] for key in ("clean", "extras")}
        if fresh == size:
            return self._moved(batch), [latest.victim_states[row] for row in rows]
        older = self._replay.sample(size - fresh, *batch)
        return self._moved({key: torch.cat([batch[key], older[key]]) for key in batch}), None

    def _moved(self, batch: Batch) -> Batch:
        return {key: to_device(value, self.run.device) for key, value in batch.items()}


@torch.no_grad()
def _deliver(generator: Any, problem: AttackProblem, clean: Tensor) -> Tensor:
    """What a generator, or `None`, shows in play. It is sent to collectors without the trainer."""
    if generator is None:
        return clean
    changes = generator(problem.layout.to_images(clean.to(generator.pattern.device)))
    return problem.deliver(clean, changes)


def few(images: Tensor, one_in: int = 4) -> slice:
    """The discriminator needs only part of a batch: each image holds hundreds of patches."""
    return slice(max(1, len(images) // one_in))
