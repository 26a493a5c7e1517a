"""How every attack is trained: judge it on the real env, improve it, and again."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor, nn

from adversarial_gym.adversaries.best_checkpoint import BestCheckpoint
from adversarial_gym.adversaries.collection import Perturb, Player, Rollout, unchanged
from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.adversaries.sameness import require_the_same
from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.registry import require_access
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.learning.budget import LONGEST_ROUND, Budget
from adversarial_gym.learning.loop import Metrics, RunOptions, Trainer
from adversarial_gym.learning.replay import Batch
from adversarial_gym.playing.attacker import Attacker
from adversarial_gym.playing.conditions import Condition
from adversarial_gym.playing.engine import Engine
from adversarial_gym.playing.envs import FirstRow
from adversarial_gym.playing.outcomes import RETURN, SUCCESS, Metric
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import AttackWarning, UsageError
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.spaces.target import Target
from adversarial_gym.threats.linf import DEFAULT_EPSILON, require_change
from adversarial_gym.threats.registry import threat_class
from adversarial_gym.threats.threat import Threat
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.inspection.identity import identify
from adversarial_gym.victims.policy import Policy
from adversarial_gym.victims.victim import Victim

USUAL: dict[str, Any] = {"epsilon": DEFAULT_EPSILON, "seed": 0, "threat": "observation"}
_COPIES_OF_A_STEP = 8  # that a round holds at once
_BYTES_FOR_GRADIENTS = 4_000  # for each value of an image
_LONGEST_CHUNK = 32  # a longer one is budgeted as this, since even the shortest window takes a look
Product = TypeVar("Product", bound=TrainedAttack)


@dataclass(frozen=True)
class TrainingRun:
    """`player`'s steps are counted against `budget`, and so are the queries of `problem`."""

    player: Player
    problem: AttackProblem
    budget: Budget
    folder: RunDirectory
    seed: int
    device: torch.device
    identity: dict[str, str]
    metric: Metric | None = None
    """The one that the user stated."""


class AttackTrainer(Trainer):
    """Each round opens with a window that judges the attack, and so does the end."""

    actor: nn.Module
    """The part of `networks` that becomes the attack."""
    counter = "round"

    def __init__(self, run: TrainingRun) -> None:
        super().__init__(run.folder, run.seed, run.budget.rounds + 1)
        self.run = run
        self.best = BestCheckpoint(clean_return=0.0)
        run.problem.metric = run.metric or RETURN

    @abstractmethod
    def calibrate(self, rows: Batch) -> None:
        """See the unattacked rollout of round 0."""

    @abstractmethod
    def attack(self, clean: Tensor, extras: Tensor) -> Tensor:
        """The planes that the finished attack would deliver."""

    @abstractmethod
    def improve(self, index: int, judged: Rollout) -> Metrics:
        """Spend round `index`'s share of the budget."""

    def score(self, rollout: Rollout) -> float:
        """What the attack lowers."""
        if self.run.problem.target:  # the misses' sum would also fall if episodes grew shorter
            return rollout.rows["reward"].mean().item()
        return rollout.mean_return()

    def consider(self, score: float, index: int) -> None:
        """Keep the attack that round `index` has judged, if it is the best."""
        self.best.challenge(self.actor, score, index)

    def deliver(self, attack: Attack, threat: Threat, clean: Tensor, extras: Tensor) -> Tensor:
        """The planes that an `Attack` delivers in the episodes in play."""
        problem = self.run.problem
        rows = [copy(history) for history in problem.histories]
        conditions = [Condition(threat, problem.epsilon, attack)] * len(rows)
        attacker = Attacker(problem.policy, problem.codec.space, self.run.device)
        delivery = attacker.deliver(problem.observations(clean, extras), conditions, rows)
        return problem.layout.read(delivery.batch, batched=True).to(clean.device)

    def explore(
        self, index: int, judged: Rollout, perturb: Perturb, longest: int = LONGEST_ROUND
    ) -> Iterator[Rollout]:
        """The round's share of real steps. A task may pay late, so long episodes are played out."""
        run, seed = self.run, derive_seed(self.run.seed, "exploring", index)
        if judged.holds_an_end:
            return run.player.play(perturb, run.budget.share(index).steps, seed, longest)
        steps = run.budget.whole_episodes(index)
        return run.player.play(perturb, steps.start, seed, longest, most=steps.stop)

    def train_round(self) -> Metrics:
        budget, index, metrics = self.run.budget, self.done, {}
        if budget.affordable_steps() < 2 * budget.window:  # lost work has used up the later rounds
            self.total = index + 1
        if budget.affordable_steps() >= budget.window:
            judged = self._judge(index)
            metrics = {"return": self.score(judged)}
        if index + 1 < self.total:
            metrics |= self.improve(index, judged)
        return {"round": index, **budget.spent, **metrics}

    @property
    def score_name(self) -> str:
        """What `score` measures."""
        return "share off target" if self.run.problem.target else self.run.problem.metric.name

    def describe(self, metrics: Metrics) -> str:
        note = f"{self.score_name} {metrics['return']:.4g} " if "return" in metrics else ""
        return f"{note}(clean {self.best.clean_return:.4g}) after {metrics['env_steps']} env steps"

    def save(self, **more: Any) -> None:
        budget = self.run.budget
        super().save(
            champion=asdict(self.best),
            identity=self.run.identity,
            finished=self.done >= self.total,
            spent=budget.spent,
            by_success=self.run.problem.metric.is_rate,
            windows=[budget.rounds, budget.window],
            **more,
        )

    def restore(self, state: dict[str, Any]) -> None:
        budget = self.run.budget
        budget.rounds, budget.window = state.get("windows", (budget.rounds, budget.window))
        self.total = budget.rounds + 1
        if state["finished"]:
            self.total, self.replay = state["round"], None
        super().restore(state)
        self.best = BestCheckpoint(**state["champion"])
        if state.get("by_success"):
            self.run.problem.metric = SUCCESS
        counters = budget.steps, budget.queries
        for counter, spent in zip(counters, state["spent"].values(), strict=True):
            counter.spent = max(counter.spent, spent)  # the ledger also holds lost work
        require_the_same(self.folder, state, self.run.identity, self.run.problem)

    def _judge(self, index: int) -> Rollout:
        """From starts that it has not trained on, or it would learn them by heart.

        Round 0 is unattacked.
        """
        run, perturb = self.run, self.attack if index else unchanged
        seed = derive_seed(run.seed, "judging", index)
        (rollout,) = run.player.play(perturb, run.budget.window, seed)
        if index:
            self.consider(self.score(rollout), index)
            return rollout
        if rollout.first_payment is None and not rollout.holds_an_end:
            rollout = self._reach_a_reward(seed) or rollout
        if run.metric is None and run.problem.target is None and rollout.rows["succeeds"].any():
            run.problem.metric = SUCCESS  # the return may even rise where the agent fails
            rollout.rows["reward"] = rollout.rows["succeeds"].float()
        self.best = BestCheckpoint(clean_return=self.score(rollout))
        self.calibrate(rollout.rows)
        return rollout

    def _reach_a_reward(self, seed: int) -> Rollout | None:
        """Windows that end before the task pays judge nothing. This is the first longer one."""
        run, budget = self.run, self.run.budget
        longest = min(budget.longest_window, budget.affordable_steps() // 6)
        if longest <= budget.window:
            return None
        (episode,) = run.player.play(unchanged, 1, seed, most=longest)
        if episode.first_payment is None:
            return None
        looks = min(2 * episode.first_payment, len(episode.victim_states)) + 1
        budget.lengthen_windows(min(looks * run.problem.cadence.steps, longest + 1))
        self.total = budget.rounds + 1
        (rollout,) = run.player.play(unchanged, budget.window, seed)
        return rollout


def probing_budget(
    steps: int, queries: int, rounds: int, victim: Victim, count_lost_work: bool
) -> Budget:
    """For a training that spends on probes the queries that its play leaves."""
    cost = 1 / min(victim.cadence.steps, _LONGEST_CHUNK)
    budget = Budget(steps, queries, rounds, 0.5, cost, count_lost_work)
    if queries < 1.5 * cost * steps:
        raise UsageError(
            f"victim_queries={queries} leaves too few for probes: each decision costs one. "
            f"Allow at least {1.5 * cost * steps:.0f}, or leave it out."
        )
    return budget


def stored_target(target: Target | None, settings: Mapping[str, Any]) -> Target | None:
    """The one that is stated, or else the one that a run was begun with."""
    if not isinstance(target, Target | None):
        raise UsageError(f"target must be an adversarial_gym.Target, not {target!r}.")
    return target or (Target(**settings["target"]) if settings.get("target") else None)


@torch.inference_mode(False)
def train_attack(
    product: type[Product],
    make_trainer: Callable[[TrainingRun], AttackTrainer],
    engine: Engine,
    threat: str,
    budget: Budget,
    options: RunOptions,
    epsilon: float,
    method_settings: Mapping[str, Any],
    needs: Access,
    target: Target | None = None,
    metric: Metric | None = None,
) -> Product:
    """From a user's arguments, through a trainer, to the best attack that it judged."""
    testbed, seed, env = engine.testbed, options.seed, FirstRow(engine.envs)
    victim, device = testbed.victim, resolve_device(testbed.device)
    with seeded_globals(derive_seed(seed, "networks")):
        bound = threat_class(threat, chosen=True)(testbed.image(env))
        policy = Policy(victim, env.action_space, budget.queries)
        problem = AttackProblem(bound, require_change(bound.check(epsilon)), policy, target)
        require_access(f"Training {product.kind}", needs, victim, env.action_space)
        refuse_too_large(bound.layout, budget, method_settings.get("replay_gigabytes", 0))
        problem.extras(env.reset(seed=derive_seed(seed, "example"))[0])
        identity = identify(victim, env, testbed.factory.make_env) if options.run_dir else {}
        limits = {"env_steps": budget.steps.limit, "victim_queries": budget.queries.limit}
        settings = {**limits, "seed": int(seed), **problem.describe(), **method_settings}
        settings |= {"metric": metric.name} if metric else {}
        with options.open(product.kind, settings) as folder, budget.recorded_in(folder.path):
            player = Player(engine.envs, problem, budget.steps)
            trainer = make_trainer(
                TrainingRun(player, problem, budget, folder, seed, device, identity, metric)
            )
            trainer.train(product.kind, options.progress)
    _check_strength(best := trainer.best, budget, problem.metric, trainer.score_name)
    trainer.actor.load_state_dict(best.weights)
    returns = {"clean": best.clean_return, "attacked": best.attacked_return}
    kept = {"round": best.round, "window": budget.window, "returns": returns}
    kept["metric"] = trainer.score_name
    training = {"victim": victim.name, "settings": settings, "spent": budget.spent, "kept": kept}
    return product(trainer.actor.cpu(), problem.epsilon, training)


def _check_strength(best: BestCheckpoint, budget: Budget, metric: Metric, score: str) -> None:
    if not best.weights:
        raise UsageError("Interrupted rounds used up the budget before one attack was judged.")
    clean, attacked = metric.sign * best.clean_return, metric.sign * best.attacked_return
    if best.clean_return <= 0 and set(best.returns) == {best.clean_return}:
        doubt = (
            f"Every window of {budget.window} steps earned {clean:.4g}, attacked or not, so the "
            "attack could not be judged, and the last one was kept. If the task pays later, raise "
            "env_steps to ten episodes or more. Evaluate it beside the controls."
        )
    elif not (best.does_damage and best.beats_luck):
        doubt = (
            f"At its best, the attack took the {score} from {clean:.4g} to {attacked:.4g} over "
            f"{budget.window} steps, which is little, or could be luck. That may be a weak attack "
            "and not a robust agent: raise the budgets, and compare with the controls and with a "
            "white-box attack."
        )
    else:
        return
    warnings.warn(doubt, AttackWarning, stacklevel=5)


def refuse_too_large(layout: ImageLayout, budget: Budget, replay_gigabytes: float) -> None:
    """Before the work, and not by a kill in the middle of it."""
    size, values = layout.space.low.nbytes, layout.space.low.size
    replay = min(replay_gigabytes * 1e9, 2 * size * budget.steps.limit)
    needed = _COPIES_OF_A_STEP * size * budget.steps.limit / budget.rounds
    needed += replay + _BYTES_FOR_GRADIENTS * values
    if needed > (memory := psutil.virtual_memory().total):
        raise UsageError(
            f"Training on {layout.space.shape} images needs about {needed / 1e9:.0f} GB, and this "
            f"machine has {memory / 1e9:.0f}. Lower env_steps, or resize the env's observations, "
            "for instance with gymnasium.wrappers.ResizeObservation."
        )
