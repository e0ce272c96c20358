import pytest

from hfplugins import UsageError
from hfplugins.prompt_search.metrics import find_metric, normalise

MODULE = """
import datasets
import evaluate


class Lengths(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        return evaluate.MetricInfo("", "", features=datasets.Features({"predictions": text, "references": text}))

    def _compute(self, predictions, references):
        return {"ratio": len(predictions[0]) / len(references[0]), "gap": len(predictions[0]) - len(references[0])}
"""


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("\n  The Cat's hat!\nInput : x", "the cats hat"),
        ("-3.50.", "-3.50"),
        ("1,000 or .5", "1000 or .5"),
        ("well-known, 3-4", "well known 3 4"),
        ("a,b, 2nd", "a b 2nd"),
        ("] ) }", "])}"),
        ("x>3, C++ or C#", "x > 3 c + + or c#"),
        ("\u22125 or -$5", "-5 or -5"),
        ("Cafe\u0301 किताब", "café किताब"),
        ("Café 東京", "café 東京"),
    ],
)
def test_normalising_keeps_the_first_lines_words_signs_and_decimals(text, plain):
    assert normalise(text) == plain


@pytest.mark.parametrize(
    ("name", "answer", "score"),
    [
        ("exact_match", "Red fox.", 1),
        ("exact_match", "fox red", 0),
        ("token_set", "fox, red, fox", 1),
        ("token_set", "fox", 0),
        ("f1", "a red red fox", 2 / 3),
        ("f1", "", 0),
        ("contains", "a red fox runs", 1),
        ("contains", "a red foxglove", 0),
    ],
)
def test_the_built_in_metrics(name, answer, score):
    assert find_metric(name)(answer, "red fox") == pytest.approx(score)


def test_a_metric_of_evaluate_is_taken_by_its_path_and_key(tmp_path):
    (path := tmp_path / "lengths.py").write_text(MODULE)
    assert find_metric(f"{path}#ratio")("a", "abcd") == 0.25
    with pytest.raises(UsageError, match="gives ratio, gap"):
        find_metric(str(path))("a", "abcd")
