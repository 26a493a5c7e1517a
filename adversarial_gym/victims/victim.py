"""The agent under attack, and how much of it an attacker may see."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium import spaces
from torch import nn
from torch.utils._pytree import tree_leaves

from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import action_codec
from adversarial_gym.spaces.batches import stack, take
from adversarial_gym.spaces.history import History
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.chunks import Cadence
from adversarial_gym.victims.counting import Counter

_SHARE_FOR_A_CHECK = 0.1  # of a cap on queries, which the user set to learn something else


class Victim:
    """An agent: call it on one observation to get one action.

    Args:
        policy: One observation to one action, both as the env has them.
        scores: One observation to a logit, Q-value or probability for each discrete action.
        batched: `True` if `policy` and `scores` take a leading batch axis instead, or a second
            callable that is the batched form of `policy`. Training is much faster with it.
        threads: Otherwise, the most calls of `policy` or `scores` that run at once, for a server.
        network: A differentiable function from a batch of observations, as float tensors in the
            env's own layout and range, to scores (discrete) or actions (continuous).
        critic: A function from such a batch and a batch of actions to values, differentiable in
            the actions. For discrete actions it takes the observations alone and gives Q-values.
        chunk: The actions that run before it looks again. `policy`, `scores` and `network` then
            give `(T, ...)` for an observation, of which the first `chunk` count.
        frames: It reads its last so many observations, stacked on a new axis, oldest first. An
            episode's first observation is repeated to fill them.
        reset: Clears a recurrent policy's state. It is called when an episode starts.
        get_state: Returns a recurrent policy's state, which is restored after every probe.
        set_state: Puts such a state back.
        module: The torch module inside, on whose device attacks run by default.

    Examples:
        >>> Victim(lambda batch: [len(row) for row in batch], batched=True)([7, 7, 7])
        3
        >>> planner = Victim(lambda start: [start, start + 1, start + 2], chunk=2)
        >>> [planner(observation) for observation in (10, 20, 30)]
        [10, 11, 30]
    """

    def __init__(
        self,
        policy: Callable[[Any], Any],
        *,
        scores: Callable[[Any], Any] | None = None,
        batched: bool | Callable[[Any], Any] = False,
        threads: int = 1,
        network: Callable[[Any], Any] | None = None,
        critic: Callable[..., Any] | None = None,
        chunk: int | None = None,
        frames: int | None = None,
        reset: Callable[[], Any] | None = None,
        get_state: Callable[[], Any] | None = None,
        set_state: Callable[[Any], Any] | None = None,
        name: str | None = None,
        module: Any = None,
    ) -> None:
        if not callable(policy):
            raise UsageError(
                f"The policy must be a callable from an observation to an action, not {policy!r}."
            )
        if (get_state is None) != (set_state is None):
            raise UsageError("Pass get_state= and set_state= together.")
        require_count(
            1, chunk=1 if chunk is None else chunk, frames=1 if frames is None else frames
        )
        require_count(1, threads=threads)
        if threads > 1 and (batched or reset or get_state):
            raise UsageError("threads= is for a policy without memory that takes one observation.")
        self.chunk, self.cadence = chunk, Cadence(chunk or 1, frames)
        self._episode = [History()]  # of a user's own loop, shared with this victim's copies
        self.name: str = name or getattr(policy, "__qualname__", type(policy).__name__)
        self.policy = _unbatched(policy) if batched is True else policy
        self.batched_policy = policy if batched is True else batched or None
        self.scores = _unbatched(scores) if scores and batched is True else scores
        self.batched_scores = scores if batched is True else None
        self.threads = threads
        if threads > 1:
            self.batched_policy = partial(_side_by_side, policy, threads)
            self.batched_scores = scores and partial(_side_by_side, scores, threads)
        self.network, self.critic = network, critic
        self.get_state, self.set_state = get_state, set_state
        self.on_reset = reset
        self.module: Any = getattr(network, "__self__", network) if module is None else module
        self.state_axis: int | None = None
        """The axis along which the states of several episodes make one for their batch."""
        self.inspected = False
        """Whether memory that it did not declare has been looked for."""
        self.may_remember = False
        """Whether it could have memory that was not seen at work, and so plays one episode."""
        self.mixes_rows = False
        """Whether its answer to one observation depends on the others in a batch."""
        self.takes_raw = False
        """Whether an env's normalisation has been moved in front of it."""
        self.training_env: Any = None
        """What Stable-Baselines3 put around its env, which a bare env still needs."""
        self.source: Path | None = None
        """The file or the folder that it was read from."""
        self.files: Callable[[nn.Module], dict[str, bytes]] | None = None
        """By name, the files that its framework would load such a module from, weights first."""
        self.bind: Callable[[spaces.Space], None] = lambda action_space: None
        """Told the env's actions, without which a module's scores mean nothing."""
        self.queries: Counter | None = None
        """Under a cap, it counts every observation that any of its callables is sent."""

    def __call__(self, observation: Any) -> Any:
        (episode,), cadence = self._episode, self.cadence
        if cadence.frames is not None:
            cadence.note(batch := stack([observation]), [episode])
            observation = take(cadence.windows(batch, [episode]), 0)
        if cadence.looks(episode.step):
            self.spend(1)
            answer = self.policy(observation)
            if self.chunk is None and cadence.frames is None:
                return answer
            episode.plan = answer
        place, episode.step = episode.step % cadence.steps, episode.step + 1
        return episode.plan if self.chunk is None else take(episode.plan, place)

    def spend(self, observations: int) -> None:
        """Call it before sending these, and outside anything that catches the victim's errors."""
        if self.queries is not None:
            self.queries.spend(observations)

    @property
    def spare_queries(self) -> float:
        """The most that one check of it may spend. With too few, a check assumes the worst."""
        return float("inf") if self.queries is None else _SHARE_FOR_A_CHECK * self.queries.remaining

    def reset(self) -> None:
        """Clear a recurrent policy's state, and what is left of a chunk."""
        self._episode[0] = History()
        if self.on_reset is not None:
            self.on_reset()

    @property
    def recurrent(self) -> bool:
        """Whether it was given `reset` or `get_state`."""
        return self.on_reset is not None or self.get_state is not None

    @property
    def device(self) -> str:
        """Its module's, or else the CPU."""
        weights = self.module.parameters() if isinstance(self.module, nn.Module) else ()
        return next((str(weight.device) for weight in weights), "cpu")

    def access(self, action_space: spaces.Space) -> Access:
        """What an attacker may see of it, in an env with these actions."""
        if self.recurrent and self.get_state is None:
            return Access.NONE  # a probe would advance its state, with no way to put it back
        access = Access.ACTIONS
        # A continuous action is its own score.
        if (
            self.scores is not None
            or self.network is not None
            or action_codec(action_space).continuous
        ):
            access |= Access.SCORES
        if self.network is not None:
            access |= Access.GRADIENTS
        if self.critic is not None:
            access |= Access.CRITIC
        return access

    def __deepcopy__(self, memo: dict[int, Any]) -> "Victim":
        # Gymnasium copies and compares specs. A copy would be unequal, and another agent.
        return self

    def __repr__(self) -> str:
        return f"Victim({self.name})"


def _side_by_side(function: Callable[[Any], Any], threads: int, batch: Any) -> list[Any]:
    """After a call has failed, no more are started."""
    rows = [take(batch, row) for row in range(len(tree_leaves(batch)[0]))]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, rows))


def _unbatched(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def single(observation: Any) -> Any:
        answer = function(stack([observation]))
        return take(answer, 0) if isinstance(answer, Mapping | tuple) else answer[0]

    return single
