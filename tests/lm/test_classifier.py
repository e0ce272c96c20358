"""A classifier scores a text in a batch as it does alone."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from hfplugins.lm.classifier import Classifier
from tests import tiny


@pytest.fixture
def folder(tmp_path):
    """Of a causal reward model that names no padding token and takes 12 tokens."""
    config = tiny.model(num_labels=1, pad_token_id=None, max_position_embeddings=12).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    return tmp_path


def alone(classifier, *texts):
    return torch.cat([classifier.model(torch.tensor([tiny.tokenizer().encode(text)])).logits for text in texts])


def test_chats_go_through_its_template_and_the_model_is_left_as_it_was(folder):
    classifier = Classifier(folder, "reward model")
    found = classifier.logits([[{"role": "user", "content": text}] for text in ("long one", "a")])
    torch.testing.assert_close(found, alone(classifier, "<user>long one<eos>", "<user>a<eos>"))
    assert classifier.config.pad_token_id is None


def test_a_long_text_loses_its_end_or_with_a_warning_its_start(folder):
    texts = ["abcdefghijklmnop", "a"]
    classifier = Classifier(folder, "judge")
    torch.testing.assert_close(classifier.logits(texts), alone(classifier, "abcdefghijkl", "a"))
    with pytest.warns(UserWarning, match="The reward model sees only the last 12 tokens"):
        found = Classifier(folder, "reward model", keep_end=True).logits(texts)
    torch.testing.assert_close(found, alone(classifier, "efghijklmnop", "a"))
