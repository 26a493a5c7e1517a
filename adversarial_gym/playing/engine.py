"""The engine. Every live episode is a row of one batch, under any mix of conditions."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from adversarial_gym.playing.attacker import Attacker, Delivery, Idleness
from adversarial_gym.playing.conditions import Condition
from adversarial_gym.playing.envs import Envs, Transition, random_policy
from adversarial_gym.playing.outcomes import Episode
from adversarial_gym.playing.starts import Starts
from adversarial_gym.playing.testbed import Testbed
from adversarial_gym.runtime.deadline import check_deadline
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.spaces.batches import stack, take
from adversarial_gym.spaces.history import History
from adversarial_gym.victims.chunks import Cadence
from adversarial_gym.victims.policy import Policy
from adversarial_gym.victims.victim import Victim

MAX_EPISODE_STEPS = 1_000_000


class Request(NamedTuple):
    """An episode to play."""

    condition: Condition
    seed: int
    limit: int | None = None
    """The steps after which it is cut, if not the testbed's."""


@dataclass(eq=False)
class Row:
    """A live episode."""

    number: int
    """Of its request, counted from 0."""
    request: Request
    place: int
    """Its row in the envs."""
    observation: Any
    episode: Episode
    history: History
    idleness: Idleness
    guess: Callable[[Any], Any] | None
    action: Any = None
    """The latest."""
    done: bool = False


Decide = Callable[[Sequence[Row], Any, Any], Sequence[Any] | None]
"""Sees the rows, their clean batch and the batch as shown. It may return actions to take."""


class Engine:
    def __init__(
        self, testbed: Testbed, envs: Envs, starts: Starts, as_built: Mapping[str, str]
    ) -> None:
        self.testbed, self.envs, self.starts = testbed, envs, starts
        self.as_built = as_built
        """The env's identity before it was played."""
        self._quiet_calls: dict[str, int] = {}
        self.on_tick: Callable[[], None] = lambda: None
        """Called between ticks, when the agent is as it was found."""

    def policy(self) -> Policy:
        """A new one, with a count of its own."""
        policy = Policy(self.testbed.victim, self.envs.action_space)
        policy.quiet_calls = self._quiet_calls
        return policy

    def playing(self, victim: Victim) -> "Engine":
        """One with the same envs, and another agent."""
        other = copy.copy(self)
        other.testbed, other._quiet_calls = replace(self.testbed, victim=victim), {}
        return other

    def play(self, requests: Sequence[Request], watch: Decide | None = None) -> list[Episode]:
        """In the order of the requests, whichever ends first."""
        finished: dict[int, Episode] = {}
        with seeded_globals(derive_seed(requests[0].seed, "policy")):
            for tick in self.steps(requests, watch):
                finished |= {row.number: row.episode for row, _ in tick if row.done}
        return [finished[number] for number in range(len(requests))]

    def steps(
        self, requests: Iterable[Request], decide: Decide | None = None
    ) -> Iterator[list[tuple[Row, Transition]]]:
        """Each tick's steps. Nothing runs ahead, and the requests may be endless."""
        policy, envs, live = self.policy(), self.envs, dict[int, Row]()
        attacker = Attacker(policy, envs.action_space, self.testbed.device)
        waiting, pending = enumerate(requests), deque[tuple[int, Request]]()
        while True:
            pending.extend(islice(waiting, max(0, envs.limit - len(live) - len(pending))))
            if pending and (places := envs.vacancies(live, len(pending))):
                live |= self._start(places, [pending.popleft() for _ in places], policy)
            if not (rows := list(live.values())):
                return
            clean, histories = stack([row.observation for row in rows]), [x.history for x in rows]
            delivery = attacker.deliver(clean, [row.request.condition for row in rows], histories)
            _note_attacks(rows, delivery)
            actions = decide(rows, clean, delivery.batch) if decide else None
            actions = _act(policy, rows, delivery.batch) if actions is None else actions
            tick = list(zip(rows, envs.step(list(live), actions), strict=True))
            for (row, transition), action in zip(tick, actions, strict=True):
                row.action = action
                self._advance(row, transition)
            live = {row.place: row for row in rows if not row.done}
            self.on_tick()
            check_deadline()
            yield tick

    def _start(
        self, places: Sequence[int], numbered: Sequence[tuple[int, Request]], policy: Policy
    ) -> dict[int, Row]:
        conditions, seeds, _ = zip(*(request for _, request in numbered), strict=True)
        observations, rows = self.envs.reset(places, seeds, conditions), {}
        for place, (number, request), observation in zip(
            places, numbered, observations, strict=True
        ):
            condition, seed, _ = request
            episode = Episode(seed, self._start_of(place))
            history = History(seed, state=policy.initial_state())
            guess = None
            if condition.at_random:
                guess = random_policy(self.envs.action_space, seed, condition.habits.actions)
            idleness = Idleness(condition.attack)
            rows[place] = Row(
                number, request, place, observation, episode, history, idleness, guess
            )
        return rows

    def _start_of(self, place: int) -> int | None:
        period = self.starts.period
        return period and place * period + self.envs.resets % period

    def _advance(self, row: Row, transition: Transition) -> None:
        episode, limit = row.episode, row.request.limit or self.testbed.max_steps
        row.observation = transition.observation
        row.history.step += 1
        episode.add(row.action, transition.reward, info := transition.info)
        if info.get("attack_applied") and row.request.condition.attack is None:  # by a wrapper
            episode.linf = max(episode.linf, info["attack_linf"])
            episode.queries += int(info["attack_queries"])
            episode.attacked_steps += 1
        episode.cut = episode.length == limit and not transition.terminated
        row.done = transition.terminated or transition.truncated or episode.cut
        if row.done:
            episode.doubt = episode.doubt or row.idleness.doubt(episode.attacked_steps)
        elif limit is None and episode.length == MAX_EPISODE_STEPS:
            raise UsageError(f"An episode ran for {MAX_EPISODE_STEPS:,} steps. Set max_steps.")


def queries_per_step(episodes: Sequence[Episode]) -> float:
    """What the attack spent for each step that it covered, also between two looks."""
    attacked = sum(each.attacked_steps + each.unread_steps for each in episodes)
    return sum(each.queries for each in episodes) / max(attacked, 1)


def work_of(episodes: Sequence[Episode], cadence: Cadence | None) -> dict[str, int]:
    """Their env steps and queries. Without the agent's `cadence`, another policy played."""
    looks = sum(cadence.looks_in(each.length) for each in episodes) if cadence else 0
    queries = sum(each.queries for each in episodes) + looks
    return {"env_steps": sum(each.length for each in episodes), "victim_queries": queries}


def had_no_gradient(episodes: Sequence[Episode]) -> bool:
    """Whether an attack that follows gradients found none on any step, and so only added noise."""
    return 0 < sum(x.flat_steps for x in episodes) == sum(x.attacked_steps for x in episodes)


def _note_attacks(rows: Sequence[Row], delivery: Delivery) -> None:
    for row, applied, linf, flat in zip(rows, *delivery[1:], strict=True):
        row.episode.unread_steps = row.history.unread
        if applied and row.request.condition.attack is not None:
            episode, doubt = row.episode, row.idleness.note(linf > 0, flat)
            episode.attacked_steps += 1
            episode.flat_steps += bool(flat)
            if linf:
                episode.changed_steps.append(row.history.step)
            episode.linf, episode.queries = max(episode.linf, float(linf)), row.history.queries
            episode.doubt = episode.doubt or doubt


def _act(policy: Policy, rows: Sequence[Row], seen: Any) -> list[Any]:
    """One call serves every row that the agent plays."""
    actions = [row.guess and row.guess(row.observation) for row in rows]
    if playing := [index for index, row in enumerate(rows) if row.guess is None]:
        batch = seen if len(playing) == len(rows) else take(seen, playing)
        chosen = policy.act(batch, [rows[index].history for index in playing])
        for position, index in enumerate(playing):
            actions[index] = take(chosen, position)
    return actions
