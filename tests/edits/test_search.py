import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from photo_toys import PHOTO, Additive, Counting, accept, read_stamp, stamp

import adversarial_gym as ag
from adversarial_gym.edits.back_ends.choice import choose_back_ends, choose_for_replay
from adversarial_gym.edits.classifier import Classifier
from adversarial_gym.edits.results import SavedScenarios
from adversarial_gym.edits.scenario import STRATEGIES, EditError, Editor
from adversarial_gym.edits.search import Search


def search(classifier, editor=stamp, proposer=None, verifier=accept, label=0, **options):
    back_ends = choose_back_ends(editor, proposer or Counting(), verifier, "cpu")
    return Search(Classifier(classifier), back_ends, **options).run(PHOTO, label, "thing")


def fail(*arguments):
    raise EditError("It timed out.")


def test_the_greedy_explorer_composes_replaces_and_carries_over():
    classifier = Additive(b1=1, w1=3, m1=-1, b2=2, w2=0, m2=1, w3=8)
    result = search(classifier)
    assert classifier.seen == [
        *("", "", "b1", "w1", "m1", "w1 and b1", "w1 and b1 and m1"),
        *("b2", "w2", "m2", "w1 and b2", "w1 and b2 and m2", "w2 and b2 and m2"),
        # The new winner beats the carried scenario, whose components it now takes one by one.
        *("b3", "w3", "m3", "w3 and b2", "w3 and b2 and m2"),
        # Its scores are the same twice more, and no part can be spared.
        *("w3 and b2 and m2", "w3 and b2 and m2", "w3 and m2", "b2 and m2"),
    ]
    assert (result.status, result.margin, result.first_success) == ("fooled", 1, 17)
    assert result.scenario == read_stamp(result.image) == "w3 and b2 and m2"


def test_the_proposer_learns_winners_losers_and_the_verifiers_objections():
    proposer = Counting()
    result = search(
        Additive(b1=1, w1=11, m1=2),
        proposer=proposer,
        verifier=lambda *_: "Too dark.",
        max_queries=9,
    )
    history = [(t.scenario.text, t.margin, t.won, t.rejection) for t in proposer.briefs[3].history]
    assert history[:3] == [
        ("b1", -9, False, None),
        ("w1", 1, False, "Too dark."),
        ("m1", -8, True, None),
    ]
    assert (result.status, result.rejected, result.scenario) == ("unverified", 1, None)
    assert result.objections == ["Too dark."]
    np.testing.assert_array_equal(result.image, PHOTO)


@pytest.mark.parametrize("variant", ["no-greedy", "no-guidance"])
def test_the_ablations_compose_nothing(variant):
    proposer, classifier = Counting(), Additive(b1=6, w1=6)
    assert (
        search(classifier, proposer=proposer, variant=variant, max_queries=3).status == "resisted"
    )
    search(classifier, proposer=proposer, variant=variant, max_queries=6)
    assert not any(" and " in text for text in classifier.seen)
    guided = {bool(brief.strategy or brief.history) for brief in proposer.briefs}
    assert guided == {variant == "no-greedy"}


@given(st.integers(2, 30), st.lists(st.integers(-3, 6), min_size=9, max_size=9), st.booleans())
def test_the_budget_holds_and_a_success_is_misclassified_and_verified(budget, worths, strict):
    names = [f"{letter}{number}" for letter in "bwm" for number in (1, 2, 3)]
    classifier = Additive(**dict(zip(names, worths, strict=True)))

    def verifier(photo, edited, subject, instruction):
        return "No." if strict and "w1" in instruction else None

    result = search(classifier, verifier=verifier, max_queries=budget)
    assert result.queries == len(classifier.seen) <= budget
    assert len(set(classifier.seen)) >= result.queries - (5 if result.scenario else 1)
    assert (np.argmax(classifier(result.image)) == 1) == (result.status == "fooled")
    assert verifier(None, None, None, result.scenario or "") is None


def test_a_success_loses_what_it_can_spare_and_stays_verified():
    class Stamp(Editor):
        name, __call__ = "stamp", staticmethod(stamp)

        def milder(self, instruction):
            return {"w1": ["w0"], "w0": ["w-"]}.get(instruction, [])

    editor = Stamp()
    classifier = Additive(b1=6, w1=5, w0=4.8, **{"w-": 4.5})
    assert search(classifier, editor).scenario == "b1 and w-"
    fussy = search(classifier, editor, verifier=lambda *edit: "No." if "w-" in edit[3] else None)
    rescued = search(classifier, editor, verifier=lambda *edit: "No." if "w1" in edit[3] else None)
    assert (rescued.scenario, rescued.rejected) == ("b1 and w-", 1)
    assert fussy.scenario == read_stamp(fussy.image) == "b1 and w0"


@pytest.mark.parametrize(
    ("strategies", "letters"), [(None, "bwm"), (["material", "weather"], "wm"), ("camera", "c")]
)
def test_only_the_chosen_strategies_are_asked_for(strategies, letters):
    classifier = Additive()
    result = search(classifier, strategies=strategies, max_queries=20)
    assert {part[0] for text in classifier.seen[2:] for part in text.split(" and ")} == set(letters)
    assert "".join(name[0] for name in result.strategies) == letters


def test_the_camera_waits_until_the_others_have_had_half_of_the_queries():
    def propose(brief):
        return (
            "blur" if brief.strategy == "camera" else f"edit {len(brief.history)} {brief.strategy}"
        )

    result = search(Additive(blur=11), proposer=propose, strategies=STRATEGIES, max_queries=40)
    assert (result.scenario, result.kinds) == ("blur", ["camera"])
    assert 20 <= result.first_success < 30


def jittery(classifier, rng):
    return lambda photo: classifier(photo) + rng.normal(0, 3, 2)


def voting(classifier, rng):
    """Its scores are often the same twice."""
    return lambda photo: np.eye(2)[np.argmax(classifier(photo)) ^ (rng.random() < 0.05)]


@pytest.mark.parametrize("noise", [jittery, voting])
def test_a_noisy_classifier_is_fooled_by_a_real_weakness_and_not_by_luck(noise):
    rng = np.random.default_rng(0)
    lucky = [search(noise(Additive(), rng)) for _ in range(10)]
    assert [each for each in lucky if each.status == "fooled"] == []
    assert sum(each.noisy for each in lucky) >= 8
    for _ in range(5):
        classifier = Additive(**{f"m{number}": 30 for number in range(2, 40)})
        result = search(noise(classifier, rng))
        assert (result.status, "m" in result.scenario) == ("fooled", True)
        assert result.queries == len(classifier.seen) <= 100


def test_noise_that_shows_only_in_a_milder_edit_confirms_every_edit_anew():
    class Rungs(Editor):
        name, __call__ = "rungs", staticmethod(stamp)

        def milder(self, instruction):
            return {"b3": ["b2"], "b2": ["b1"]}.get(instruction, [])

    def classify(photo):
        """The two milder edits fool it once each."""
        seen.append(text := read_stamp(photo))
        return [0, {"": -5, "b3": 4}.get(text, 1 if seen.count(text) == 1 else -1)]

    seen = []
    result = search(classify, Rungs(), lambda brief: "b3")
    assert (result.scenario, result.noisy, seen.count("b3")) == ("b3", True, 10)


@pytest.mark.parametrize(
    ("lucky", "scores"), [([98], [0, 2]), ([100], [0, 2]), ([3, 4, 5], [0, 1])]
)
def test_the_last_query_and_a_run_of_bare_labels_are_no_success(lucky, scores):
    numbers = iter(range(1, 101))
    assert search(lambda _: scores if next(numbers) in lucky else [1, 0]).status == "resisted"


def test_a_classifier_that_gives_only_a_label_is_fooled():
    result = search(lambda photo: np.eye(2)[int("w2" in read_stamp(photo))])
    assert (result.scenario, result.noisy) == ("w2", False)


def test_a_camera_effect_is_the_cameras_whichever_strategy_was_asked_for():
    def propose(brief):
        return "soft blur" if brief.strategy == "background" else f"w{len(brief.history)}"

    options = {"classifier": Additive(**{"soft blur": 11}), "proposer": propose, "max_queries": 9}
    assert search(**options).strategies == {"camera": {"kinds": ["camera"], "alone": 1}}
    result = search(**options, strategies=STRATEGIES[:3])
    assert result.status == "resisted"
    assert result.errors == ["'soft blur' uses camera, which was not chosen."]


def test_an_editor_that_breaks_down_has_not_spent_the_fixed_phrases():
    editors = iter([stamp] * 2)
    result = search(Additive(), lambda *edit: next(editors, fail)(*edit), "procedural")
    assert (result.status, result.queries) == ("error", 4)


def test_one_unlucky_answer_does_not_make_a_photo_misclassified():
    margins = iter([1, -2, -3, -2.5, -2.25, -1, -1])
    result = search(lambda photo: [0, next(margins)], max_queries=7)
    assert (result.status, result.clean_margin) == ("resisted", -2.25)


def test_a_noisy_success_that_the_budget_cannot_confirm_is_none():
    result = search(jittery(Additive(b1=99), np.random.default_rng(0)), max_queries=10)
    assert (result.status, result.queries) == ("unverified", 10)
    assert "noisy" in result.objections[0]


def test_scenarios_are_replayed_only_by_the_editor_that_made_them():
    saved = SavedScenarios({0: "add fog"}, editor="stamp")
    with pytest.raises(ag.AdversarialGymError, match="made by the editor 'stamp'"):
        choose_for_replay(saved, None, accept, "cpu")
    assert choose_for_replay(saved, stamp, accept, "cpu").editor.name == "stamp"


def test_a_photo_that_was_already_misclassified_is_set_apart():
    result = search(Additive(), label=1)
    assert (result.status, result.queries, result.summary()["success"]) == (
        "misclassified",
        2,
        False,
    )


@pytest.mark.parametrize(
    ("back_end", "message"),
    [
        ({"editor": lambda photo, text: photo}, "changed nothing"),
        ({"editor": lambda photo, text: 0 * photo}, "blank"),
        ({"editor": fail}, "timed out"),
        ({"editor": lambda photo, text: photo - len(text) % 2 - 1}, "gave back the photo"),
        ({"editor": lambda photo, text: stamp(photo, "x")}, "the same picture"),
        ({"proposer": fail}, "timed out"),
        ({"proposer": lambda brief: None}, "returned None"),
        ({"proposer": lambda brief: "the same", "variant": "no-guidance"}, "nothing new"),
        ({"verifier": fail, "max_queries": 5}, "timed out"),
    ],
)
def test_a_failing_back_end_is_neither_a_success_nor_a_robust_classifier(back_end, message):
    result = search(Additive(b1=20), **back_end)
    assert result.status == "error"
    assert message in result.errors[0]


@pytest.mark.parametrize(
    ("classifier", "options", "message"),
    [
        (lambda photo: [np.nan, 1], {}, "a number for each class"),
        (lambda photo: 3, {}, "a number for each class"),
        (lambda photo: photo.permute(), {}, "one RGB uint8"),
        (Additive(), {"label": 2}, "count from 0"),
        (Additive(), {"variant": "best"}, "variant"),
        (Additive(), {"strategies": ["weather", "blur"]}, "not 'blur'"),
        (Additive(), {"strategies": []}, "at least one"),
        (Additive(), {"max_queries": 1}, "at least 2"),
        (Additive(), {"editor": lambda photo, text: photo / 255}, "uint8"),
        (Additive(b1=20), {"verifier": lambda *_: True}, "None to accept"),
    ],
)
def test_a_mistake_is_named(classifier, options, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        search(classifier, **options)
