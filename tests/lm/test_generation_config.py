"""No field of a model's generation config reaches our own generation, but for its token ids."""

import pytest
import torch

from hfplugins import WatchCallback
from hfplugins.lm import generation
from tests import tiny
from tests.training import trainer

PROMPTS = [f"{n}+{n % 7}" for n in range(70, 78)]
FIELDS = [
    {"repetition_penalty": 5.0},
    {"no_repeat_ngram_size": 1},
    {"suppress_tokens": list(range(5, 200))},
    {"sequence_bias": [[[77], 10.0]]},
    {"forced_eos_token_id": 77},
    {"guidance_scale": 5.0},
    {"max_time": 1e-9},
]


def configured(family="llama", *, lora=False, **fields):
    model = tiny.model(family, lora=lora).eval()
    vars(model.generation_config).update(fields)
    return model


def likeliest(model, tokens, count):
    start = len(tokens)
    while len(tokens) < start + count and tiny.EOS not in tokens[start:]:
        tokens = [*tokens, int(model(torch.tensor([tokens])).logits[0, -1].argmax())]
    return tiny.tokenizer().decode(tokens[start:], skip_special_tokens=True).strip()


@pytest.mark.parametrize("fields", FIELDS, ids=lambda fields: next(iter(fields)))
def test_greedy_answers_are_the_likeliest_tokens_whatever_the_model_asks_for(fields):
    model, tokenizer = configured(**fields), tiny.tokenizer()
    expected = [likeliest(model, tokenizer(prompt)["input_ids"], 12) for prompt in PROMPTS]
    assert generation.greedy_answers(model, tokenizer, PROMPTS, 12) == expected


@pytest.mark.parametrize("lora", [False, True])
def test_the_watch_judges_the_likeliest_tokens_whatever_the_model_asks_for(tmp_path, lora):
    model, seen = configured(lora=lora, repetition_penalty=5.0, suppress_tokens=list(range(5, 200))), []
    expected = [likeliest(model, tiny.tokenizer()(prompt)["input_ids"], 16) for prompt in PROMPTS]

    def judge(requests, answers):
        seen.append(answers)
        return [0] * len(answers)

    watch = WatchCallback([{"text": prompt} for prompt in PROMPTS], judge=judge, max_new_tokens=16, checks=False)
    trainer(tmp_path, watch, model=model, max_steps=1).train()
    assert seen[0] == expected
    assert model.generation_config.repetition_penalty == 5.0


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_sampling_draws_from_the_whole_distribution(family):
    model = configured(family, do_sample=True, top_h=0.2, top_k=3, min_p=0.5, temperature=0.1)
    settings = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    config = generation.neutral_generation_config(model, do_sample=True, **settings)
    generated = model.generate(input_ids=torch.tensor([[7, 8, 9]]), generation_config=config)
    assert torch.equal(generated.scores[0], generated.logits[0])


def test_a_field_that_is_not_known_yet_does_not_reach_the_search():
    model, seen = configured(top_z=0.5, eos_token_id=[2, 9]), []

    def search(model, input_ids, generation_config, **others):
        seen.append(generation_config)

    config = generation.neutral_generation_config(model, max_new_tokens=1)
    model.generate(input_ids=torch.tensor([[7, 8]]), generation_config=config, custom_generate=search)
    assert not hasattr(seen[0], "top_z")
    assert (seen[0].eos_token_id, seen[0].pad_token_id, seen[0].bos_token_id) == ([2, 9], tiny.PAD, tiny.BOS)


def test_a_setting_of_none_wins_over_the_models_stop_tokens():
    model, prompt = configured(eos_token_id=list(range(tiny.VOCABULARY))), torch.tensor([[7, 8]])
    for settings, length in (({}, 3), ({"eos_token_id": None}, 7)):
        config = generation.neutral_generation_config(model, max_new_tokens=5, **settings)
        assert model.generate(input_ids=prompt, generation_config=config).size(1) == length
