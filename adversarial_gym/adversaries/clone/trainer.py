"""Each round plays, probes the frames that it met, and fits the clone to all the answers so far."""

import math
from copy import deepcopy
from dataclasses import asdict

import torch
from torch import Tensor, nn

from adversarial_gym.adversaries.best_checkpoint import BestCheckpoint
from adversarial_gym.adversaries.clone.probing import Prober
from adversarial_gym.adversaries.clone.survey import survey
from adversarial_gym.adversaries.cloning import adapt_probe_size, cloning_loss
from adversarial_gym.adversaries.collection import Rollout
from adversarial_gym.adversaries.training import AttackTrainer, TrainingRun
from adversarial_gym.attacks.clone import OBJECTIVES, Clone, CloneAttack
from adversarial_gym.attacks.harm import fill_cells, leading_axis
from adversarial_gym.learning.loop import Metrics, average
from adversarial_gym.learning.muon import Muon
from adversarial_gym.learning.replay import Batch, Replay
from adversarial_gym.spaces.target import Target

ENV_STEPS = 6_000
QUERIES_PER_STEP = 12
ROUNDS = 7  # each objective is tried twice, and then the best once more
_TRIALS = (0, 1, 2, 2, 1, 0)  # of objectives. The clone improves meanwhile, which this evens out
_SURVEY = 0.25  # of the queries
_PROBES = 7  # of a frame, beside the change under which it was played
_FURTHEST = 6.0  # the distance that a change within the budget can go along the first direction
_ASCENT = (1.0, 0.6)  # the steps that aim a probe, in units of its size
_BATCH = 32  # frames
_EPOCHS = 1.5  # in each round. More learn the frames by heart
_FEWEST_UPDATES = 15  # in a round
_FEWEST_IN_ALL = 45  # a short run has only one round, and 15 leave its clone a guess
_LEARNING_RATE = 0.02  # Muon's
_RARE = 0.005  # a choice that is made less often has a score that means nothing


class _Learner(nn.Module):
    probe_size: Tensor
    """In units of ε."""
    trials: Tensor
    """For each objective, the sum of its windows' scores, and their number."""

    def __init__(self, clone: Clone) -> None:
        super().__init__()
        self.clone, self.optimiser = clone, Muon(clone.parameters(), _LEARNING_RATE)
        self.register_buffer("probe_size", torch.ones(()))
        self.register_buffer("trials", torch.zeros(len(OBJECTIVES), 2))


class CloneTrainer(AttackTrainer):
    def __init__(self, run: TrainingRun, target: Target | None) -> None:
        super().__init__(run)
        problem = self._problem = run.problem
        sizes = problem.layout.shape, problem.codec.size, problem.policy.victim.chunk
        self.actor = self._clone = Clone(*sizes, asdict(target) if target else None)
        self.networks = self._learner = _Learner(self._clone).to(run.device)
        capacity = int(run.budget.queries.limit) // _PROBES
        self.replay = self._replay = Replay(capacity, run.folder)

    def calibrate(self, rows: Batch) -> None:
        clone, problem = self._clone, self._problem
        scenes = clone.coarsen(problem.sample_images(rows))
        clone.mean_image.copy_(scenes.mean(0))
        clone.contrast.fill_(problem.contrast(scenes))
        if problem.codec.continuous:
            clone.scale.fill_(rows["action"].square().mean().sqrt().item() or 1.0)

    def train_round(self) -> Metrics:
        totals, counts = self._learner.trials.cpu().T
        best = (totals / counts).nan_to_num(torch.inf).argmin()
        is_last = self.done + 1 >= self.total
        on_trial = _TRIALS[(self.done - 1) % len(_TRIALS)]
        self._clone.objective.fill_(int(best) if is_last else on_trial)
        self._attack = CloneAttack(deepcopy(self._clone), self._problem.epsilon, {})
        return super().train_round()

    def attack(self, clean: Tensor, extras: Tensor) -> Tensor:
        return self.deliver(self._attack, self._problem.threat, clean, extras)

    def consider(self, score: float, index: int) -> None:
        """The latest clone is kept, as it has seen the most. The scores choose its objective."""
        trials = self._learner.trials
        trials[int(self._clone.objective)] += trials.new_tensor([score, 1])
        self.best = BestCheckpoint(self.best.clean_return)
        super().consider(score, index)

    def improve(self, index: int, judged: Rollout) -> Metrics:
        budget = self.run.budget
        played = Rollout.join([judged, *self.explore(index, judged, self._jostle)])
        prober = Prober(self._problem, self._clone, played)
        if index == 0:
            self._survey(prober, int(_SURVEY * budget.rounds * budget.share(0).queries))
        frames = max(0, budget.share(index).queries // _PROBES)
        steps = torch.randperm(max(frames, len(prober)))[:frames] % len(prober)
        if parts := [self._probe(prober, x, index > 0) for x in steps.split(_BATCH) if len(x)]:
            self._replay.extend({key: torch.cat([x[key] for x in parts]) for key in parts[0]})
        if not len(self._replay):
            return {}
        fewest = max(_FEWEST_UPDATES, _FEWEST_IN_ALL / budget.rounds)
        updates = math.ceil(max(fewest, _EPOCHS * len(self._replay) / _BATCH))
        metrics = average(self._update(1 - done / updates) for done in range(updates))
        self._find_axis()
        return metrics

    def _survey(self, prober: Prober, queries: int) -> None:
        directions = self._clone.directions
        if len(found := survey(prober, queries)):  # or else the random ones stay
            directions.zero_()[: len(found)] = found.to(directions)
        directions *= _FURTHEST / self._problem.reach / directions[0].abs().sum()

    def _random_changes(self, *counts: int) -> Tensor:
        """The strongest, in units of ε, along random mixes of the directions."""
        directions = self._clone.directions
        return (torch.randn(*counts, len(directions)).to(directions) @ directions).sign()

    def _jostle(self, clean: Tensor, extras: Tensor) -> Tensor:
        """Play between the windows, which leads to states between the clean and the attacked."""
        changes = self._random_changes(len(clean)).cpu() * torch.rand(len(clean), 1)
        cells = changes.view(-1, *self._clone.mean_image.shape)
        return self._problem.deliver(clean, fill_cells(cells, clean))

    def _probe(self, prober: Prober, steps: Tensor, aims: bool) -> Batch:
        """Replay rows for these steps. Half of the probes are aimed, as the attack's will be."""
        clone, reach, size = self._clone, self._problem.reach, self._learner.probe_size
        images = prober.images(steps)
        scenes, changes = clone.coarsen(images), self._random_changes(_PROBES, len(steps))
        if aims:
            changes[::2] = self._aim(scenes.to(changes), changes[::2], size.item() * reach)
        strengths = (1.5 * torch.rand(_PROBES, len(steps), 1)).clamp(max=1) * size.item() * reach
        changes, answers = prober.ask(steps, images, strengths * changes.cpu())
        played = (clone.coarsen(prober.images(steps, "attacked")) - scenes).flatten(1)
        changes = torch.cat([played[None], changes])
        answers = torch.cat([prober.rollout.rows["action"][steps][None], answers])
        responses = answers.diff(dim=0) / clone.scale.item()
        size.fill_(adapt_probe_size(size.item(), responses, reach))
        return {
            "scene": scenes.half(),
            "distances": (changes @ clone.directions.cpu().T).transpose(0, 1),
            "answers": answers.transpose(0, 1),
        }

    def _aim(self, scenes: Tensor, starts: Tensor, size: float) -> Tensor:
        """Changes that move the clone's outputs some random way, and towards any target."""
        clone, target = self._clone, self._problem.target
        with torch.no_grad():
            features = clone.read(scenes)
        ways, changes = torch.randn(*starts.shape[:2], len(clone.axis)).to(starts), 0.3 * starts
        for step in _ASCENT:
            outputs = clone.predict(features, size * changes.requires_grad_())
            gain = (ways * outputs).sum()
            if target is not None:
                misses = target.error(outputs.flatten(0, 1))
                gain = 0.1 * gain - (misses if target.discrete else misses.abs()).sum()
            (slope,) = torch.autograd.grad(gain, changes)
            changes = changes.detach().add(slope.sign(), alpha=step).clamp(-1, 1)
        return changes

    def _predict(self, frames: int) -> tuple[Tensor, Tensor]:
        """Each member's outputs for a sample of the probes, and the victim's answers."""
        batch = self._replay.sample(frames, "scene", "distances", "answers")
        scenes, distances, answers = (x.to(self.run.device).float() for x in batch.values())
        outputs = self._clone(self._clone.read(scenes), distances.transpose(0, 1))
        return outputs, answers.transpose(0, 1)

    def _update(self, rate: float) -> Metrics:
        members, answers = self._predict(_BATCH)
        loss = torch.stack([cloning_loss(x, answers, self._problem.codec) for x in members]).mean()
        optimiser = self._learner.optimiser
        optimiser.set_rate(rate * _LEARNING_RATE)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return {"cloning_loss": loss.item()}

    @torch.no_grad()
    def _find_axis(self) -> None:
        """Such as left against right: the way in which probes move the clone's outputs most."""

        def centred(scores: Tensor, chosen: Tensor) -> Tensor:
            used = chosen.mean(0) > _RARE
            return (scores - (scores * used).sum(1, keepdim=True) / used.sum()) * used

        members, answers = self._predict(8 * _BATCH)
        moves = (members - members.mean(1, keepdim=True)).mean(0).flatten(0, 1)
        moves = self._problem.codec.join(centred, lambda x, _: x, moves, answers.flatten(0, 1))
        self._clone.axis.copy_(leading_axis(moves.T.cov()))
