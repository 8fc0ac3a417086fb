import random

import pytest
from scipy.stats import binomtest
from sklearn import metrics as reference

from tenuto import Agent
from tenuto.evals import evaluate, metrics
from tenuto.testing import FakeModel, fail


def drawn(seed, size):
    """Uneven labels, of which some are never predicted and one is never expected."""
    dice = random.Random(seed)
    labels = [f"label{number}" for number in range(dice.randint(1, 7))]
    expected = dice.choices(labels, weights=range(1, len(labels) + 1), k=size)
    guesses = [*labels[1:], "stray"]
    return expected, [e if dice.random() < 0.5 else dice.choice(guesses) for e in expected]


def assert_agrees(scores, confusion, expected, predicted):
    labels = sorted(set(expected))
    theirs = reference.precision_recall_fscore_support(
        expected, predicted, labels=labels, zero_division=0
    )
    assert [score.label for score in scores] == confusion.expected == labels
    for name, values in zip(("precision", "recall", "f1", "support"), theirs, strict=True):
        assert [getattr(score, name) for score in scores] == pytest.approx(list(values))
    matrix = reference.confusion_matrix(expected, predicted, labels=confusion.predicted)
    assert confusion.counts == matrix[: len(labels)].tolist()
    assert sum(map(sum, confusion.counts)) == len(expected)


@pytest.mark.filterwarnings("ignore:A single label")
def test_label_metrics_agree_with_scikit_learn():
    for seed in range(40):
        expected, predicted = drawn(seed, size=1 + seed * 3)
        pairs = list(zip(expected, predicted, strict=True))
        assert_agrees(metrics.label_scores(pairs), metrics.confusion(pairs), expected, predicted)


async def test_a_whole_eval_with_errors_agrees_with_scikit_learn():
    expected, predicted = drawn(seed=5, size=40)
    predicted[::9] = ["(error)"] * len(predicted[::9])

    def reply(request):
        answer = predicted[int(request.messages[0].text)]
        return fail(retryable=False) if answer == "(error)" else answer

    cases = [(str(number), label) for number, label in enumerate(expected)]
    [model] = (await evaluate(Agent("sorter", model=FakeModel(reply)), cases)).models

    assert model.errors == 5
    assert_agrees(model.labels, model.confusion, expected, predicted)
    assert model.accuracy == pytest.approx(reference.accuracy_score(expected, predicted))
    macro = reference.f1_score(expected, predicted, labels=sorted(set(expected)), average="macro")
    assert model.macro_f1 == pytest.approx(macro)


@pytest.mark.parametrize(("correct", "total"), [(0, 1), (1, 1), (0, 20), (7, 20), (199, 200)])
def test_the_interval_agrees_with_scipy(correct, total):
    theirs = binomtest(correct, total).proportion_ci(method="wilson")
    assert metrics.wilson_interval(correct, total) == pytest.approx(tuple(theirs))


def test_free_text_does_not_blow_up_the_matrix():
    rambling = metrics.confusion([("yes", f"Well, {number}") for number in range(500)])
    assert len(rambling.predicted) == 12
    assert rambling.counts[0][rambling.predicted.index("(other)")] == 490
    assert metrics.confusion([(str(number), "1") for number in range(101)]) is None


def test_percentiles_are_values_that_occurred():
    assert metrics.percentile(range(100, 0, -1), 95) == 95
    assert metrics.percentile([3.0], 95) == 3.0
