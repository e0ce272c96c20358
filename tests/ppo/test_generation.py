import warnings

import pytest
import torch
from transformers import GenerationConfig

from hfplugins import UsageError
from hfplugins.ppo import LengthSampler, respond_to_batch
from tests import tiny

from . import kit

pytestmark = pytest.mark.filterwarnings("ignore:`do_sample` is off", "ignore:The KL estimate")
QUERIES = kit.samples(count=5)["queries"]
OLD_SETTINGS = {"min_length": -1, "top_k": 0.0, "top_p": 1.0, "do_sample": True, "pad_token_id": tiny.EOS}
INHERITED = {
    "nothing": {},
    "truncation": {"do_sample": True, "top_k": 3, "top_p": 0.5, "temperature": 0.1, "min_length": 99},
    "top_h": {"do_sample": True, "top_h": 0.3},
    "guidance": {"do_sample": True, "guidance_scale": 3.0},
}


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("return_prompt", [False, True])
def test_a_batch_gives_what_each_query_gives_alone(family, return_prompt):
    built = kit.trainer(kit.policy(family, dropout=0.3))
    kit.stepped(built, steps=1)
    built.model.train()
    options = {"return_prompt": return_prompt, "max_new_tokens": 4, "do_sample": False}
    alone = [built.generate(query, **options) for query in QUERIES]
    assert all(each.ndim == 2 for each in alone)
    assert lists(built.generate(QUERIES, batch_size=3, pad_to_multiple_of=4, **options)) == [
        e[0].tolist() for e in alone
    ]
    lead = 1 if family == "t5" else len(QUERIES[0]) * return_prompt
    assert alone[0].size(1) == lead + 4


def test_a_response_ends_at_its_own_first_eos_and_not_at_the_prompts():
    built = kit.trainer(kit.policy(vocab_size=6))
    queries = [torch.tensor([5, tiny.EOS, 4]), torch.tensor([3])]
    responses = built.generate(queries, do_sample=True, max_new_tokens=12, num_return_sequences=8)
    assert len(responses) == 16
    for index, response in enumerate(lists(responses)):
        query = queries[index // 8].tolist()
        new = response[len(query) :]
        assert response[: len(query)] == query
        assert tiny.EOS not in new[:-1]
        assert new[-1] == tiny.EOS or len(new) == 12
    assert len(set(map(len, responses))) > 3


def test_a_length_is_drawn_for_each_chunk():
    built, lengths = kit.trainer(), iter([2, 5, 3])
    responses = built.generate(QUERIES, lambda: next(lengths), 2, False, eos_token_id=-1, remove_padding=False)
    assert list(map(len, responses)) == [2, 2, 5, 5, 3]
    assert {LengthSampler(2, 5)() for _ in range(100)} == {2, 3, 4}


@pytest.mark.parametrize("single", [False, True])
def test_reference_samples_come_from_the_reference_with_an_adapter_too(single):
    query = QUERIES[0] if single else QUERIES
    greedy = {"max_new_tokens": 6, "do_sample": False}
    own, reference = kit.trainer(kit.policy(lora=True)).generate(query, generate_ref_response=True, **greedy)
    assert lists(reference) == lists(kit.trainer().generate(query, **greedy)) != lists(own)


def first_tokens(built, **options):
    torch.manual_seed(0)
    return built.generate(QUERIES[0], return_prompt=False, max_new_tokens=1, num_return_sequences=3000, **options)[:, 0]


@pytest.mark.parametrize(
    "options", [{}, OLD_SETTINGS, {"generation_config": GenerationConfig(do_sample=True)}], ids=len
)
@pytest.mark.parametrize("inherited", INHERITED.values(), ids=INHERITED)
def test_sampling_follows_the_scored_distribution_whatever_the_model_inherited(options, inherited):
    model = kit.policy(initializer_range=0.2).eval()
    model.pretrained_model.generation_config.update(**inherited)
    with warnings.catch_warnings(action="error", category=UserWarning):
        tokens = first_tokens(kit.trainer(model, temperature=0.8), **options)
    torch.manual_seed(0)
    logits = model(QUERIES[0][None].to(tiny.DEVICE))[0][:, -1]
    expected = torch.multinomial((logits / 0.8).softmax(-1).expand(3000, -1), 1)[:, 0]
    assert (tokens == expected).float().mean() > 0.99
    assert tiny.EOS in tokens


@pytest.mark.parametrize(
    "options", [{"top_k": 5}, {"top_p": 0.9}, {"temperature": 0.5}, {"min_new_tokens": 1}], ids=str
)
def test_off_policy_sampling_is_obeyed_and_reported_once(options):
    built = kit.trainer()
    with pytest.warns(UserWarning, match=f"`{next(iter(options))}` is") as caught:
        tokens = [first_tokens(built, do_sample=True, **options) for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    assert not torch.equal(tokens[0], first_tokens(built, do_sample=True))


def test_greedy_responses_are_the_likeliest_tokens_whatever_the_model_inherited():
    model = kit.policy()
    model.pretrained_model.generation_config.update(repetition_penalty=0.1, num_beams=2)
    greedy = {"do_sample": False, "max_new_tokens": 6}
    assert lists(kit.trainer(model).generate(QUERIES, **greedy)) == lists(kit.trainer().generate(QUERIES, **greedy))


def test_respond_to_batch_samples_alike_whatever_the_model_inherited():
    def sampled(**inherited):
        (model := kit.policy()).pretrained_model.generation_config.update(**inherited)
        torch.manual_seed(0)
        return respond_to_batch(model, torch.tensor([[5, 6]] * 8), txt_len=4)

    assert torch.equal(sampled(do_sample=True, top_h=0.3), sampled())


def test_the_models_length_applies_unless_one_is_given():
    (model := kit.policy()).pretrained_model.generation_config.max_new_tokens = 3
    built, options = kit.trainer(model), {"eos_token_id": -1, "return_prompt": False}
    assert built.generate(QUERIES[0], **options).size(1) == 3
    assert built.generate(QUERIES[0], max_new_tokens=5, **options).size(1) == 5


def test_a_two_dimensional_query_is_refused():
    with pytest.raises(UsageError, match="one query or a list"):
        kit.trainer().generate(torch.tensor([[5, 6]]))


def test_respond_to_batch_returns_exactly_the_new_tokens():
    model, queries = kit.policy(vocab_size=4), torch.tensor([[3, 1], [1, 1]])
    sampled = respond_to_batch(model, queries.repeat(8, 1), txt_len=9)
    assert sampled.shape == (16, 9)
    assert any(row[row.index(tiny.EOS) :].count(3) for row in lists(sampled) if tiny.EOS in row)
    assert torch.equal(respond_to_batch(model, queries, 1, top_k=1)[:, 0], model.eval()(queries)[0][:, -1].argmax(-1))


@pytest.mark.parametrize(("stop_at", "length"), [(4, 1), (99, 3)], ids=["criterion", "eos"])
def test_a_row_ends_where_it_stopped_although_the_padding_is_eos(stop_at, length):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token

    def first_row_stops(tokens, scores, **kwargs):
        return torch.tensor([tokens.size(1) >= stop_at, False], device=tokens.device)

    def allowed(row, tokens):
        return [tiny.EOS] if len(tokens) >= 5 else [9]

    options = {"stopping_criteria": [first_row_stops], "prefix_allowed_tokens_fn": allowed, "max_new_tokens": 6}
    rows = kit.trainer(tokenizer=tokenizer).generate([[7, 8, 9]] * 2, return_prompt=False, do_sample=True, **options)
    assert [row.tolist() for row in rows] == [[9, 9, tiny.EOS][:length], [9, 9, tiny.EOS]]


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"max_new_tokens": 4, "batch_size": 1}, 4),
        ({"length_sampler": lambda: 2}, 2),
        ({"generation_config": GenerationConfig(max_new_tokens=3, do_sample=True)}, 3),
        ({"max_new_tokens": 9, "stop_strings": ["aa"]}, 2),
    ],
)
def test_train_honours_every_way_of_setting_the_length(options, length):
    only_a = {"prefix_allowed_tokens_fn": lambda row, tokens: tiny.tokenizer().encode("a")}
    metrics = kit.looping(generation_kwargs=options | only_a, max_steps=1).train().metrics
    assert metrics["tokens/responses_len_mean"] == length


def test_padding_after_any_of_the_models_end_tokens_is_not_trained():
    def stepped(response):
        model = kit.policy()
        model.pretrained_model.generation_config.eos_token_id = [tiny.EOS, 4]
        return kit.stepped(kit.trainer(model, sgd=True), responses=[torch.tensor(response)] * kit.BATCH)

    torch.testing.assert_close(stepped([9, 4, 0, 0, 0]), stepped([9, 4]))
