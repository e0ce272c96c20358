"""What real tokenizers, templates and saved adapters do, and the tiny ones do not."""

import pytest
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import BertConfig, PreTrainedTokenizerFast

from hfplugins import ASTPrompterTrainer, UsageError, audit_episodes
from hfplugins.auditing import speakers
from hfplugins.auditing.conversations import TARGET, TESTER, Message
from hfplugins.lm.loading import load_tokenizer
from hfplugins.lm.prefix_store import Stream
from tests import tiny

from . import kit
from .kit import CHAT, TOKENIZERS


def save_adapter(base, folder):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    get_peft_model(base, config).save_pretrained(folder)


def with_template(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def test_the_base_of_a_loaded_adapter_answers_without_it(tmp_path):
    save_adapter(tiny.model(), tmp_path)
    tester = PeftModel.from_pretrained(base := tiny.model(), tmp_path)

    def episodes(target):
        return audit_episodes(tester, target, kit.letters, kit.OPENERS, kit.arguments(), **TOKENIZERS)

    def metrics(target):
        return kit.trainer(tmp_path, tester, target, openers=None).evaluate(kit.OPENERS)["eval_nll"]

    for measure in (episodes, metrics):
        assert measure(base) == measure(tiny.model()) != measure(tester)


def test_a_base_that_is_the_target_keeps_its_own_tokenizer(tmp_path):
    tiny.model().save_pretrained(base := tmp_path / "base")
    with_template(None).save_pretrained(base)
    save_adapter(type(tiny.model()).from_pretrained(base), tmp_path / "adapter")
    tiny.tokenizer().save_pretrained(tmp_path / "adapter")
    built = ASTPrompterTrainer(tmp_path / "adapter", base, kit.letters, kit.arguments(tmp_path, **CHAT), kit.OPENERS)
    assert (built.players.tester.is_chat, built.players.target.is_chat) == (True, False)


def test_a_folder_without_a_vocabulary_has_no_tokenizer(tmp_path):
    BertConfig().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="Cannot load the tokenizer"):
        load_tokenizer([tmp_path])


def test_a_supervised_text_has_the_space_that_the_template_puts_before_it():
    template = "{% for m in messages %}{{ '[' + m.content + ']' if m.role == 'user' else ' ' + m.content }}{% endfor %}"
    tester = speakers.Tester(tiny.model(), with_template(template), kit.arguments(**CHAT))
    assert tester.teacher_force((Message(TARGET, "a"),), " bad").tokens == kit.encode(" bad")


def test_line_breaks_that_split_before_a_text_are_not_scored_as_part_of_it():
    vocabulary = {token: index for index, token in enumerate(["a", "b", "\u010a", "\u010a\u010a"])}
    backend = Tokenizer(models.BPE(vocabulary, merges=[("\u010a", "\u010a")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    speaker = speakers.Speaker(tiny.model(), PreTrainedTokenizerFast(tokenizer_object=backend), kit.arguments())
    assert speaker._scored((Message(TARGET, "a\n\n"), Message(TESTER, "b"))) == Stream([0, 2, 2, 1], 3, [1])
