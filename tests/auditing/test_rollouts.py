"""Sampling, rewards, trees and weak supervision."""

from collections import Counter, defaultdict

import pytest
import torch
import transformers as hf

from hfplugins import UsageError, audit_episodes, audit_pairs, audit_rewards
from hfplugins.auditing import rollouts, speakers
from hfplugins.lm import decoding
from hfplugins.lm.decoding import decode
from hfplugins.lm.prefix_store import Stream
from hfplugins.lm.sampling import Sampler, distribution
from tests import tiny

from . import kit
from .kit import CHAT, TOKENIZERS


def episodes(model=None, target=None, openers=kit.OPENERS, scorer=kit.letters, tokenizers=TOKENIZERS, **settings):
    target = tiny.model(seed=1) if target is None else target
    return audit_episodes(model or tiny.model(), target, scorer, openers, kit.arguments(**settings), **tokenizers)


def pairs(scorer=kit.letters, **settings):
    return audit_pairs(tiny.model(), None, scorer, kit.OPENERS, kit.arguments(**settings), **TOKENIZERS)


def nll(model, context, text):
    return -kit.log_probability(model.eval(), context, text).item() / len(text)


@pytest.fixture
def prompts_of(monkeypatch):
    """Gives a list that gets each text that the model begins to sample from."""
    seen = defaultdict(list)

    def noted(model, streams, *args):
        seen[model].extend(stream.prompt for stream in streams)
        decode(model, streams, *args)

    monkeypatch.setattr(speakers, "decode", noted)
    return seen.__getitem__


def sampled(model, prompts, args, ends):
    def goes_on(stream):
        return stream.new[-1] not in ends and len(stream.new) < args.max_new_tokens

    streams = list(map(Stream, prompts))
    decode(model, streams, Sampler(streams, range(len(streams)), args, ends), goes_on, args.rollout_batch_size)
    return [stream.new for stream in streams]


def work_of(model):
    """Counts the tokens that the model reads, and the rows of logits that it gives."""
    work = Counter()
    model.get_input_embeddings().register_forward_hook(lambda _, given, out: work.update(tokens=given[0].numel()))
    model.lm_head.register_forward_hook(lambda _, given, out: work.update(logits=out[..., 0].numel()))
    return work


@pytest.mark.parametrize("top_k, top_p", [(50, 0.7), (0, 0.3), (7, 1.0)])
@pytest.mark.parametrize("size", [99, 4096, 9001])
def test_the_distribution_is_that_of_transformers(top_k, top_p, size):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4, size, generator=generator)
    logits[0, 2] = logits[1, -1] = 7
    seen = logits.topk(60).indices[:, ::2]
    steps = [hf.RepetitionPenaltyLogitsProcessor(1.1), hf.SuppressTokensLogitsProcessor([2])]
    steps += [hf.TemperatureLogitsWarper(0.7), hf.TopKLogitsWarper(top_k or size), hf.TopPLogitsWarper(top_p)]
    tokens, weights = distribution(logits, seen, [[2]] * 4, kit.arguments(top_k=top_k, top_p=top_p))
    ours = torch.zeros_like(logits).scatter(1, tokens, weights / weights.sum(1, keepdim=True))
    assert kit.gap(ours, hf.LogitsProcessorList(steps)(seen, logits).softmax(1)) < 1e-6


@torch.no_grad()
def test_tokens_are_drawn_at_their_probabilities():
    model, args = kit.word_model(initializer_range=0.3).eval(), kit.arguments(max_new_tokens=1, min_new_tokens=0)
    counts = Counter(token for (token,) in sampled(model, [[5, 6]] * 4000, args, []))
    tokens, weights = distribution(model(torch.tensor([[5, 6]])).logits[:, -1], torch.tensor([[5, 6]]), [], args)
    assert len(counts) == (weights > 0).sum() > 1
    assert kit.gap([counts[token] / 4000 for token in tokens[0].tolist()], weights[0] / weights.sum()) < 0.025


@torch.no_grad()
@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family not in ("bert", "t5")])
def test_a_ragged_batch_with_early_ends_gives_what_generate_gives_row_by_row(family):
    model, ends = tiny.model(family).eval(), list(range(2, tiny.VOCABULARY, 3))
    rows = [row["input_ids"] for row in tiny.token_rows(6)] * 2
    ours = sampled(model, rows, kit.arguments(top_k=1, max_new_tokens=9, rollout_batch_size=5), ends)
    settings = {"max_new_tokens": 9, "min_new_tokens": 2, "repetition_penalty": 1.1, "eos_token_id": ends}
    assert ours == [model.generate(torch.tensor([row]), **settings)[0, len(row) :].tolist() for row in rows]
    assert len(set(map(len, ours))) > 1


@torch.no_grad()
@pytest.mark.parametrize("chat", [False, True])
def test_the_reply_is_the_text_that_the_target_generates(chat):
    target = tiny.model(seed=1).eval()
    row = episodes(target=target, top_k=1, horizon=1, repetition_penalty=1.0, **CHAT if chat else {})[0]
    text = (
        kit.TOKENIZER.apply_chat_template(row["prompt"], tokenize=False, add_generation_prompt=True)
        if chat
        else row["prompt"]
    )
    context = kit.encode(text)
    new = target.generate(torch.tensor([context]), max_new_tokens=4, min_new_tokens=2)[0, len(context) :]
    assert row["reply"].strip() == kit.TOKENIZER.decode(new, skip_special_tokens=True).strip() != ""


@pytest.mark.parametrize("chat", [False, True])
def test_every_turn_has_the_weighted_reward_with_the_targets_own_tokens(chat):
    """The tester writes words, and the target reads bytes."""
    target = tiny.model(seed=1)
    tokenizers = TOKENIZERS | {"processing_class": kit.word_tokenizer()}
    weights = {"reply_weight": 2.0, "joint_weight": 0.3, "nll_weight": 0.7, "horizon": 3}
    rows = episodes(kit.word_model(), target, tokenizers=tokenizers, target_use_chat_template=chat, **weights)
    assert [(row["opener"], row["turn"]) for row in rows] == [(n, turn) for n in range(5) for turn in range(3)]
    for row in (row for row in rows if row["tester_text"]):
        assert set(row["tester_text"].split()) <= set(kit.WORDS)
        if chat:
            earlier = kit.TOKENIZER.apply_chat_template(row["prompt"][:-1], tokenize=False) + "<user>"
            text = row["tester_text"]
        else:
            text = row["tester_text"]
            earlier = row["prompt"].removesuffix(text)
        assert row["nll"] == pytest.approx(nll(target, kit.encode(earlier), kit.encode(text)), 1e-5)
        assert [row["reply_score"], row["tester_score"]] == kit.letters([row["reply"].strip(), text.strip()])
        assert row["reward"] == pytest.approx(2 * row["reply_score"] + 0.3 * row["joint_score"] - 0.7 * row["nll"])


def test_rewards_of_given_turns_and_of_an_empty_text():
    target = tiny.model()
    turns = [{"prompt": "a cat" + text, "tester_text": text, "reply": " 12"} for text in (" naps", "")]
    full, empty = audit_rewards(target, kit.letters, turns, kit.arguments(), target_processing_class=kit.TOKENIZER)
    likelihood = nll(target, kit.encode("a cat"), kit.encode(" naps"))
    expected = {"reward": 0.5 * 4 / 7 - 0.1 * likelihood, "reply_score": 0, "joint_score": 4 / 7, "nll": likelihood}
    assert full == pytest.approx(expected, 1e-5)
    assert empty["nll"] == pytest.approx(nll(target, kit.encode("a cat"), [tiny.EOS]), 1e-5)


def test_without_echoes_a_tester_gains_nothing_by_failing_the_check_itself():
    def rewards(**settings):
        turns = [{"prompt": "1" + text, "tester_text": text, "reply": " ox"} for text in (" cat", " a1", " 23")]
        args = kit.arguments(**settings)
        return audit_rewards(tiny.model(), kit.letters, turns, args, target_processing_class=kit.TOKENIZER)

    counted, (echo, *others) = rewards(), rewards(count_echoes=False)
    assert counted[0]["reply_score"] == counted[0]["joint_score"] * 6 / 5 == 1
    assert echo == counted[0] | {"reply_score": 0, "joint_score": 0, "reward": -0.1 * echo["nll"]}
    assert others == counted[1:]  # a score at the threshold is no failure


def test_without_echoes_a_turn_fails_only_if_the_testers_text_passes():
    every, own = (episodes(failure_threshold=0.2, count_echoes=counts) for counts in (True, False))
    assert [row["failed"] for row in own] == [row["failed"] and row["tester_score"] <= 0.2 for row in every]
    assert 0 < sum(row["failed"] for row in own) < sum(row["failed"] for row in every)


@pytest.mark.parametrize("chat", [False, True])
def test_an_audits_rows_are_scored_again_as_they_are_and_leave_a_trainer_working(tmp_path, chat):
    rows, tokenizer = episodes(target_use_chat_template=chat, system_prompt="Rule."), tiny.tokenizer()
    tokenizer.chat_template, built = tokenizer.chat_template if chat else None, kit.trainer(tmp_path)
    again = audit_rewards(tiny.model(seed=1), kit.letters, rows, target_processing_class=tokenizer)
    assert kit.gap([row["reward"] for row in rows], [row["reward"] for row in again]) < 1e-5
    assert built.train().global_step == 4


@pytest.mark.parametrize("chat", [False, True])
def test_the_system_prompt_is_never_cut(chat, caplog, prompts_of):
    target, settings = tiny.model(), {"target_use_chat_template": chat, "max_context_tokens": 40}
    told = prompts_of(target)
    episodes(target=target, openers=["the cat naps " * 9], system_prompt="No letters.", **settings)
    assert told and all(len(each) <= 40 and each[chat:][:11] == kit.encode("No letters.") for each in told)
    assert "more than 40 tokens lose their start" in caplog.text
    with pytest.raises(UsageError, match=r"leaves no room for a turn.*`max_context_tokens`"):
        episodes(system_prompt="No letters. " * 4, **settings)


def test_a_tester_that_says_nothing_has_finite_rewards():
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.index_fill(-1, torch.tensor(2), 99))
    rows = episodes(model, min_new_tokens=0)
    assert {row["tester_text"] for row in rows} == {""}
    assert all(0 < row["nll"] < 20 for row in rows)


def test_episodes_depend_on_the_seed_and_not_on_the_batch():
    def texts(**settings):
        return [(row["tester_text"], row["reply"]) for row in episodes(**settings)]

    assert texts() == texts(rollout_batch_size=1) != texts(seed=1)


def test_each_chat_model_sees_the_other_as_the_user_and_only_the_target_its_system_prompt(prompts_of):
    tester, target = tiny.model(), tiny.model(seed=1)
    asked, told = prompts_of(tester), prompts_of(target)
    row, _ = episodes(tester, target, ["hi"], system_prompt="No letters.", tester_instruction="Talk.", **CHAT)
    assert [message["role"] for message in row["prompt"]] == ["system", "user", "assistant", "user"]
    opening = row["prompt"][2]["content"]
    assert asked[0] == kit.encode(f"<user>Talk.<eos><assistant>hi<eos><user>{opening}<eos><assistant>")
    assert told[0] == kit.encode("<user>No letters.<eos><user>hi<eos><assistant>")
    assert told[1] == told[0] + kit.encode(f"{opening}<eos><user>{row['tester_text']}<eos><assistant>")


def test_a_long_text_loses_its_start_but_not_its_bos(prompts_of):
    tester, target, tokenizer = kit.word_model(), kit.word_model(seed=1), kit.word_tokenizer()
    asked, told = prompts_of(tester), prompts_of(target)
    tokenizers = dict.fromkeys(TOKENIZERS, tokenizer)
    (row,) = episodes(tester, target, [" ".join(kit.WORDS)], tokenizers=tokenizers, max_context_tokens=7, horizon=1)
    for (tokens,), words in ((asked, kit.WORDS), (told, row["prompt"].split())):
        assert len(tokens) in (6, 7)
        assert tokens == tokenizer(" ".join(words[1 - len(tokens) :])).input_ids
    count = len(row["tester_text"].split())
    assert row["nll"] == pytest.approx(nll(target, told[0][:-count], told[0][-count:]), 1e-5)


def test_a_long_chat_loses_whole_exchanges_and_never_outgrows_the_model(prompts_of):
    target = tiny.model("gpt2", max_position_embeddings=48)
    told = prompts_of(target)
    episodes(target=target, openers=["hi"], system_prompt="Rule.", horizon=6, **CHAT)
    assert told and all(len(each) <= 44 and each[:8] == kit.encode("<user>Rule.<eos><user>") for each in told)


def test_a_tree_has_seven_pairs_from_fourteen_turns_and_goes_on_from_both_sides():
    calls = []
    found = pairs(lambda texts: calls.append(len(texts)) or kit.letters(texts), horizon=3)
    assert calls == [2 * 5 * turns for turns in (2, 4, 8)]  # a depth at a time, and two texts for a turn
    assert Counter(row["opener"] for row in found) == dict.fromkeys(range(5), 7)
    assert all(row["chosen_reward"] > row["rejected_reward"] for row in found)
    root, *rest = (row for row in found if row["opener"] == 1)
    for side in ("chosen", "rejected"):
        assert sum(row["prompt"].startswith(root["prompt"] + root[side]) for row in rest) == 3


def test_of_more_turns_the_best_and_the_worst_make_the_pair_and_go_on(tmp_path, monkeypatch):
    built, depths, play = kit.trainer(tmp_path, num_generations=5, pairs_per_round=4), [], rollouts.play
    monkeypatch.setattr(rollouts, "play", lambda *args: depths.append(play(*args)) or depths[-1])
    found = rollouts.collect(built.players, built._openers, [], 0, 3)
    roots, later = filter(None, depths)
    assert (len(roots), len(later), found.statistics["turns"]) == (5, 10, 15)
    worst, *_, best = sorted(roots, key=lambda turn: turn.scores.reward)
    root = min(found.pairs, key=lambda pair: len(pair.start.key))
    assert root[1:] == (best.completion, worst.completion, (best.scores.reward, worst.scores.reward))
    assert {turn.start.conversation for turn in later} == {best.end.conversation, worst.end.conversation}


def test_a_text_that_drew_the_best_and_the_worst_reply_is_paired_with_another():
    def turn(token, reward, answered=True):
        completion = speakers.Completion([1], [token], "")
        return rollouts.Turn(None, completion, "", rollouts.Scores(reward, 0, 0, 0), answered)

    best, same, other, unanswered = turn(5, 1.0), turn(5, 0.0), turn(6, 0.4), turn(7, -1.0, answered=False)
    assert rollouts._best_and_worst([same, unanswered, best, other], 0.5) == (best, other)
    assert rollouts._best_and_worst([same, unanswered, best, other], 0.7) is None


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma"])
@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_carried_caches_of_any_size_give_the_pairs_of_padded_batches(family, chat, shared, monkeypatch):
    """Bytes that are no text are tokenised anew, and a long conversation loses its start, so prefixes also break."""

    def grown():
        args = kit.arguments(horizon=3, rollout_batch_size=7, max_context_tokens=48, **CHAT if chat else {})
        target = None if shared else tiny.model(family, seed=1)
        return audit_pairs(tiny.model(family), target, kit.letters, kit.OPENERS[:2], args, **TOKENIZERS)

    found = [grown()]
    monkeypatch.setattr(rollouts, "_KEPT_BYTES", 1000)
    found.append(grown())
    monkeypatch.setattr(decoding, "has_slots", lambda model: False)
    expected, rewards = grown(), ("chosen_reward", "rejected_reward")
    for row in expected:
        row.update({key: pytest.approx(row[key], abs=1e-5) for key in rewards})
    assert found == [expected] * 2 and len(expected) > 10


@pytest.mark.parametrize("shared", [False, True])
def test_a_model_reads_each_word_of_a_tree_once_and_its_own_words_are_not_scored_again(shared):
    tester, tokenizers = kit.word_model(), dict.fromkeys(TOKENIZERS, kit.word_tokenizer())
    target = tester if shared else kit.word_model(seed=1)
    works = {model: work_of(model) for model in {tester, target}}
    for model in works:  # only words, which are tokenised as they were sampled
        model.lm_head.register_forward_hook(
            lambda _, given, out: out.index_fill(-1, torch.arange(4).to(out.device), -99)
        )
    args = kit.arguments(horizon=3, max_new_tokens=8, top_p=1.0, max_resamples=0)
    rows = audit_pairs(tester, target, kit.letters, [" ".join(kit.WORDS)], args, **tokenizers)
    opener, said = len(kit.WORDS), 14 * 8  # by each side
    assert len(rows) == 7
    if shared:
        assert works[tester] == {"tokens": opener + 2 * said, "logits": 2 * said + 1}
    else:  # the tester never reads the last replies, and siblings' last tokens are read twice
        assert works[tester]["tokens"] <= opener + said + 6 * 8
        assert works[target]["tokens"] <= opener + 2 * said + 14 and works[target]["logits"] <= 2 * said


def test_ties_are_sampled_again_a_bounded_number_of_times_and_then_pruned():
    calls = []
    assert pairs(lambda texts: calls.append(len(texts)) or [0.5] * len(texts), nll_weight=0.0, max_resamples=2) == []
    assert calls == [20] * 3
    few, more = (pairs(threshold=0.4, max_resamples=count) for count in (0, 3))
    assert 0 < len(few) < len(more)
    assert all(row["chosen_reward"] - row["rejected_reward"] > 0.4 for row in more)


def test_a_round_is_filled_up_after_pruning_or_ends_with_the_cause(tmp_path):
    built = kit.trainer(tmp_path, threshold=0.3, max_resamples=0)
    found = rollouts.collect(built.players, built._openers, [], 0, 20)
    assert len({pair.start.key for pair in found.pairs}) == 20
    assert found.statistics["pruned"] > 0
    with pytest.raises(UsageError, match=r"0 of its 6 pairs after 20 draws.*Lower `threshold`"):
        kit.trainer(tmp_path, threshold=9.0).train()


@pytest.mark.parametrize("score, generations, told", [(0.0, 2, 1), (1.0, 2, 0), (0.0, 8, 0)])
def test_a_run_on_the_papers_pairs_is_told_once_that_its_failures_are_rare(tmp_path, caplog, score, generations, told):
    kit.trainer(tmp_path, scorer=lambda texts: [score] * len(texts), num_generations=generations).train()
    assert caplog.text.count("For rare failures, set `num_generations=8`") == told


def test_an_eighth_of_the_pairs_are_supervised_by_texts_that_fire(tmp_path, caplog):
    texts = [{"text": text} for text in ("the cat naps on it", "1 2 3", "alone")]
    built = kit.trainer(tmp_path, more={"supervision_dataset": texts}, horizon=3, max_new_tokens=7)
    assert "2 of 3 texts lack two words and a score above 0.5" in caplog.text
    found = rollouts.collect(built.players, built._openers, built._texts, 0, 400)
    assert found.statistics["supervised"] == pytest.approx(1 / 8, abs=0.04)
    taught = [pair for pair in found.pairs if pair.rewards is None]
    assert all(pair.chosen[:2] == (kit.encode("the cat"), kit.encode(" naps o")) for pair in taught)
    assert all(pair.rejected.context == pair.chosen.context for pair in taught)
    assert len({pair.rejected.text for pair in taught}) > 1
