"""What to do after reading a report."""

from collections.abc import Iterator

from adversarial_gym.attacks.registry import CONTROLS
from adversarial_gym.playing.outcomes import Metric
from adversarial_gym.reporting.scales import ACCESSES, Findings, threat_of, widest_bracket

OTHER_THREATS = 'Audit it with threat="all" too, for stickers, bad frames, light and the camera.'
_HARDEN_IT = "Harden it against what broke it with ag.harden(make_env, policy, threat=report)."


def next_steps(found: Findings) -> list[str]:
    """The most useful first."""
    if found["unfinished"]:
        return ["Run it again with the same run_dir=, or the same command, and it resumes."]
    if not found["has_advantage"]:
        return list(_without_skill(found))
    return list(_after_attacks(found) if threat_of(found).chosen else _after_changes(found))


def _without_skill(found: Findings) -> Iterator[str]:
    if found["settings"].get("threshold") is not None:
        yield "State a threshold that the unattacked agent clearly beats, or leave it out."
    yield "Check that the agent gets the observations that it was trained on."
    if found["metric"] != "return":
        yield f'It was judged by {found["metric"]}. Pass metric="return" to go by the return.'
    if found["settings"].get("threshold") is None:
        yield "If a random policy does well here, state the outcome that counts with threshold=."


def _after_attacks(found: Findings) -> Iterator[str]:
    bracket, kind = widest_bracket(found), threat_of(found)
    describe = kind.describe
    if found["white_box"] is None:
        yield _give_gradients(found)
    if bracket["breaks_at"] and kind.argument != "epsilon":
        yield _HARDEN_IT
    elif bracket["breaks_at"]:
        threat = f', threat="{found["threat"]}"' * (found["threat"] != "observation")
        yield (
            f"Harden it with ag.harden(make_env, policy, epsilon={describe(bracket['breaks_at'])}"
            f"{threat}), audit the result, and set the two side by side with ag.compare."
        )
    yield from dict.fromkeys(
        _settle(found, x) for x in ACCESSES if (found[x] or {}).get("undecided")
    )
    if bracket["kept"] and bracket["breaks_at"]:
        ends = f"{describe(bracket['survives'])} and {describe(bracket['breaks_at'])}"
        yield f"To narrow it down between {ends}, name values there with {kind.argument}s=."
    if bracket["kept"] and not found["gates"]:
        name = f"{kind.argument}=" * (kind.argument != "epsilon")
        yield (
            "To keep what it has, gate it in CI, a little under what it kept: "
            f"--fail-under {_bar(found)} --at {name}{describe(bracket['survives'])}."
        )
    yield OTHER_THREATS


def _after_changes(found: Findings) -> Iterator[str]:
    factors = found["factors"].values()
    if any(each["rung"] for each in factors) or found["combination"]:
        yield _HARDEN_IT
    if any(each["suspected_at"] is not None and not each["rung"] for each in factors):
        yield _more_budget(found)
    if not found["gates"]:
        yield "Gate it in CI on the changes that it will meet, with --fail-under and --at."


def _bar(found: Findings) -> str:
    """A quarter of the way from what it kept down to the threshold, which is soon confirmed."""
    key = Metric(found["metric"]).key
    bar = (3 * widest_bracket(found)["kept"]["mean"] + found["threshold"]) / 4
    return f"{'' if key == 'return' else f'{key}='}{bar:.3g}"


def _more_budget(found: Findings) -> str:
    if found["work"].get("capped"):
        return "A higher max_queries may settle what is undecided."
    more = f"{4 * found['settings']['budget']:g}"
    return f"More work may settle what is undecided: budget={more} (--budget {more})."


def _settle(found: Findings, access: str) -> str:
    if found.get("migrated_from") == 1:
        return "Audit it again to settle what is undecided."
    if found["failures"]:
        return "Fix what failed, to settle what is undecided."
    real = [row for row in found["rows"] if row["attack"] not in CONTROLS]
    if real and not any(row["linf"] for row in real):
        return "The attacks changed no pixel: name another to settle what is undecided."
    if found["settings"]["attacks"] is not None and not any(
        access == "white_box" or not row["white_box"] for row in real
    ):
        return "To test attackers who have no gradients, audit it again without naming the attacks."
    return _more_budget(found)


def _give_gradients(found: Findings) -> str:
    weak = "No gradients were used, and surviving without them is weak evidence."
    if "gradients" in found["access"]:
        return f"{weak} Add pgd to the attacks, or leave them unnamed."
    how = "Pass victim_from_module(module, ...), Victim(policy, network=...) or an SB3 model"
    if not found["access"]:
        how += ", with get_state= and set_state= so that the agent can be probed at all"
    return f"{weak} {how}."
