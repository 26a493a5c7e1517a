import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from photo_toys import PHOTO, Additive, Counting, accept, read_stamp, stamp

import adversarial_gym as ag
from adversarial_gym.edits.back_ends.choice import BackEnds, choose_for_replay
from adversarial_gym.edits.classifier import Classifier
from adversarial_gym.edits.results import SavedScenarios
from adversarial_gym.edits.scenario import EditError
from adversarial_gym.edits.search import Search


def search(classifier, editor=stamp, proposer=None, verifier=accept, label=0, **options):
    back_ends = BackEnds(editor, proposer or Counting(), verifier)
    return Search(Classifier(classifier), back_ends, **options).run(PHOTO, label, "thing")


def fail(*arguments):
    raise EditError("It timed out.")


def test_the_greedy_explorer_composes_replaces_and_carries_over():
    classifier = Additive(b1=1, w1=3, m1=-1, b2=2, w2=0, m2=1, w3=8)
    result = search(classifier)
    assert classifier.seen == [
        *("", "b1", "w1", "m1", "w1 and b1", "w1 and b1 and m1"),
        *("b2", "w2", "m2", "w1 and b2", "w1 and b2 and m2", "w2 and b2 and m2"),
        # The new winner beats the carried scenario, whose components it now takes one by one.
        *("b3", "w3", "m3", "w3 and b2", "w3 and b2 and m2"),
        # No part can be spared.
        *("w3 and m2", "b2 and m2"),
    ]
    assert (result.status, result.margin, result.first_success) == ("fooled", 1, 17)
    assert result.scenario == read_stamp(result.image) == "w3 and b2 and m2"


def test_the_proposer_learns_winners_losers_and_the_verifiers_objections():
    proposer = Counting()
    result = search(
        Additive(b1=1, w1=11, m1=2),
        proposer=proposer,
        verifier=lambda *_: "Too dark.",
        max_queries=8,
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
    assert result.queries == len(classifier.seen) == len(set(classifier.seen)) <= budget
    assert (np.argmax(classifier(result.image)) == 1) == (result.status == "fooled")
    assert verifier(None, None, None, result.scenario or "") is None


def test_a_success_loses_what_it_can_spare_and_stays_verified():
    def editor(photo, instruction):
        return stamp(photo, instruction)

    editor.milder = lambda text: {"w1": ["w0"], "w0": ["w-"]}.get(text, [])
    classifier = Additive(b1=6, w1=5, w0=4.8, **{"w-": 4.5})
    assert search(classifier, editor).scenario == "b1 and w-"
    fussy = search(classifier, editor, verifier=lambda *edit: "No." if "w-" in edit[3] else None)
    rescued = search(classifier, editor, verifier=lambda *edit: "No." if "w1" in edit[3] else None)
    assert (rescued.scenario, rescued.rejected) == ("b1 and w-", 1)
    assert fussy.scenario == read_stamp(fussy.image) == "b1 and w0"


def test_scenarios_are_replayed_only_by_the_editor_that_made_them():
    saved = SavedScenarios({0: "add fog"}, editor="stamp")
    with pytest.raises(ag.AdversarialGymError, match="made by the editor 'stamp'"):
        choose_for_replay(saved, None, accept, "cpu")
    assert choose_for_replay(saved, stamp, accept, "cpu").editor is stamp


def test_a_photo_that_was_already_misclassified_is_set_apart():
    result = search(Additive(), label=1)
    assert (result.status, result.queries, result.summary()["success"]) == (
        "misclassified",
        1,
        False,
    )


@pytest.mark.parametrize(
    ("back_end", "message"),
    [
        ({"editor": lambda photo, text: photo}, "changed nothing"),
        ({"editor": lambda photo, text: 0 * photo}, "blank"),
        ({"editor": fail}, "timed out"),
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
        (Additive(), {"max_queries": 1}, "at least 2"),
        (Additive(), {"editor": lambda photo, text: photo / 255}, "uint8"),
        (Additive(b1=20), {"verifier": lambda *_: True}, "None to accept"),
    ],
)
def test_a_mistake_is_named(classifier, options, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        search(classifier, **options)
