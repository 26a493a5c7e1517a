"""`train_patch`: from an env factory and an agent to a sticker."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from adversarial_gym.adversaries.patch.search import USUAL_QUERIES, PatchSearch, check_corner
from adversarial_gym.attacks.patch import PatchAttack
from adversarial_gym.attacks.registry import require_access
from adversarial_gym.evaluation.numbers import amount, episodes, number
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.outcomes import Episode, Metric
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.errors import AttackWarning, UsageError
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.threats.patch import Patch
from adversarial_gym.victims.access import Access

_FEWEST_QUERIES = 5_000
_REPORTS = 20  # of progress


@torch.inference_mode(False)
def train_patch(
    make_env: Callable[[], Any],
    policy: Any,
    area: float = 0.02,
    *,
    place: tuple[int, int] | None = None,
    metric: str | Callable[[Episode], float] | None = None,
    victim_queries: int = USUAL_QUERIES,
    max_steps: int | None = None,
    seed: int = 0,
    layout: str | None = None,
    key: ImageKey = None,
    pixel_range: PixelRange = None,
    device: str | None = None,
    progress: bool = True,
) -> PatchAttack:
    """Find one still picture, and a place for it, that makes the agent fail.

    It follows the agent's gradients where there are any, and otherwise its scores or its actions.

    Args:
        make_env: With `policy` and the arguments not listed here, as for `audit`.
        area: The largest share of the image that it may cover.
        place: Its top row and left column. By default it is searched for.
        metric: What the agent is judged by, as for `audit`.
        victim_queries: The most observations that the agent may be sent, for any purpose.
        max_steps: Cuts each episode off after this many steps.
        key: The camera that sees it, or a list of them. By default, the one where it does most.
    """
    require_count(_FEWEST_QUERIES, victim_queries=victim_queries)
    require_count(0, seed=seed)
    judged_by = Metric.of(metric)
    placement: Any = {"layout": layout, "key": key, "pixel_range": pixel_range, "device": device}
    placement |= {"max_steps": max_steps, "max_queries": victim_queries}
    with (
        open_engine(make_env, policy, **placement) as engine,
        progress_bar("patch", _REPORTS, progress) as report,
    ):
        victim, actions = engine.testbed.victim, engine.envs.action_space
        threat = Patch(engine.testbed.image(engine.envs))
        if not threat.check(area):
            raise UsageError("area must be above 0.")
        require_access("A patch", Access.ACTIONS, victim, actions)
        counter = victim.queries
        assert counter is not None
        search = PatchSearch(
            engine,
            float(area),
            check_corner(threat, area, place),
            gradients=Access.GRADIENTS in victim.access(actions),
            metric=judged_by,
            queries=counter.remaining,
            seed=seed,
            judges_afresh=True,
        )
        shown = {0}

        def tick() -> None:
            if (done := _REPORTS * counter.spent // victim_queries) not in shown:
                shown.add(done)
                report(done, f"{counter.spent:,} queries")

        engine.on_tick = tick
        patch = search.run()
    patch.training["victim"] = victim.name
    patch.training["spent"]["victim_queries"] = counter.spent
    judged = patch.training["judged"]
    if judged["occlusion"] or judged["cut_after"] or not judged["breaks"]:
        warnings.warn(judgement(patch), AttackWarning, stacklevel=3)
    return patch


def judgement(patch: PatchAttack) -> str:
    """How it did on fresh episodes, in words."""
    judged = patch.training["judged"]
    metric, means = judged["metric"], judged["means"]
    clean, grey, random = (
        number(metric, means[x]) for x in ("clean", "grey-patch", "random-patch")
    )
    if steps := judged["cut_after"]:
        ending = (
            f"Those episodes were cut after {steps} steps. Whole ones take more victim_queries."
        )
    elif judged["occlusion"]:
        ending = Patch.shared_break
    else:
        ending = "" if judged["breaks"] else "That is no break."
    return (
        f"The patch leaves {amount(metric, means['patch'])} against {clean} without it "
        f"({episodes(judged['episodes'])}). In its place, a grey one leaves {grey} and a random "
        f"one {random}. {ending}"
    ).strip()
