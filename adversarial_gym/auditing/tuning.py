"""Every threshold and size that an audit goes by.

A *loss* is 0 for the unattacked agent, and a half at the threshold.
"""

from typing import NamedTuple


class Tuning(NamedTuple):
    # What a few episodes suggest
    clear: float = 0.75  # a loss that is cheap to confirm, so it is confirmed first
    still_clear: float = 0.6  # under it, such a test waits for stronger attacks
    promising: float = 0.45  # just under a break, since a look may flatter the agent
    close: float = 0.35  # a loss whose test is long, so a milder strength is tested first
    suspect: float = 0.25  # a loss that must be confirmed harmless before the agent survives
    harmful: float = 0.05  # the least loss, or share of the worst aim's, that is pursued
    most_suspects: int = 3  # the others did less harm than these
    notable: float = 0.5  # a difference in loss that two looks do not show by chance
    enough_of_the_gain: float = 0.9  # of 20 queries' on stored frames, for fewer to stand in

    # Sizes
    steps_in_a_look: int = 64  # short episodes are noisy and cheap, so a look has more of them
    smallest_look: int = 2  # one has no spread
    largest_look: int = 8
    largest_cycle: int = 32  # a look visits each start of an env that walks up to so many
    grid_look: int = 3  # episodes in the thorough grid, for attacks that query at every step
    most_episodes: int = 256  # a test that is still open then lies too close to call
    most_for_a_gate: int = 1_024  # episodes. A success rate of 99% takes hundreds
    short_episode: int = 200  # steps, up to which whole episodes are cheap enough for everything
    shortest_opening: int = 100  # steps. Most tasks pay too little in fewer
    opening_share: float = 0.2  # of an episode, if that is longer
    cut_ratio: int = 10  # times the longest unattacked episode, after which one has run on
    shortest_cut: int = 100  # steps
    cheap_queries: int = 5  # four gradient steps do nearly what 19 do
    first_queries: int = 2  # one gradient step, for a first answer within seconds
    fewer_queries: tuple[int, ...] = (5, 10)  # which may stand in for 20
    values_for_a_step: int = 4  # of an image, for each env step that trains its clone
    least_search_queries: int = 100  # a search with fewer shows nothing
    likeliest_area: float = 0.02  # where the search for a patch begins

    # The budget, which takes about ten minutes of one core for a DrQ network
    queries: int = 250_000
    queries_per_step: int = 500  # of an episode, if that is more
    env_steps: int = 50_000
    episodes: int = 80  # if those are more steps
    queries_for_stored_frames: int = 40_000  # with fewer left, no attack is tried on them
    usual_image: int = 9 * 84 * 84  # values. A query costs less on a smaller one
    most_cheapness: float = 4.0
    without_gradients: float = 4.0  # times the budget, as a search needs hundreds of queries a step
    natural_budget: float = 4.0  # times the budget, for some twenty ladders and no queries
    patch_budget: float = 3.0  # times the budget, for a training at each of several areas
    timed_budget: float = 1.5  # times the budget, as learning the timings takes env steps
    further_budget: float = 1.25  # times the budget, for the strengths past the ladder
    retest_budget: float = 1.1  # times the budget, so that one late look cannot undo a survival
    gate_budget: float = 8.0  # times the budget, to decide a gate
    episodes_after_training: int = 16  # are kept back to play what is being trained

    # The share of the budget that one test may take
    for_a_break: float = 0.25
    for_a_survival: float = 0.5
    for_a_control: float = 0.08
    for_the_floor: float = 0.1
    for_a_natural_change: float = 0.05
    for_a_screening: float = 0.25
    for_a_diagnosis: float = 0.1

    # Combinations of natural changes
    harmless: float = 0.3  # the loss of a change that may be a part
    chance: float = 0.1  # the loss that a part must add
    most_parts: int = 3  # more would be no likely accident
    combinations_of_long_episodes: int = 12


TUNING = Tuning()
