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


def test_a_batch_ends_before_a_much_longer_text_only_if_it_may_be_split(folder):
    texts, found, shapes = ["a", "abcdefghijkl"] * 8, [], []
    for splits in (False, True):
        classifier = Classifier(folder, "judge", splits=splits)
        classifier.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
        found.append(classifier.logits(texts))
    assert shapes == [(16, 12), (8, 1), (8, 12)]
    torch.testing.assert_close(*found)
