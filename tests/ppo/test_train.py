"""`train()`, its rewards, and what callbacks and loggers hear."""

import math

import numpy as np
import pytest
import torch
from datasets import Dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForSequenceClassification, TrainerCallback
from transformers.integrations import TensorBoardCallback

from hfplugins import UsageError
from tests import tiny

from . import kit

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")


def logged(built, key):
    return [entry[key] for entry in built.state.log_history]


class Listener(TrainerCallback):
    def __init__(self):
        self.heard = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda args, state, control, **kwargs: self.heard.append(f"{name[3:]} {state.global_step}")
        return super().__getattribute__(name)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_reward_rises(family, capsys):
    settings = {"max_steps": 20, "batch_size": 16, "mini_batch_size": 16, "learning_rate": 1e-2, "init_kl_coef": 0.01}
    built = kit.looping(kit.policy(family), **settings)
    assert built.train().global_step == 20
    rewards = logged(built, "env/reward_mean")
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.2
    assert rewards == pytest.approx(logged(built, "rewards/odd_share"))
    assert "20/20" in capsys.readouterr().err


def test_rewards_get_grpos_keywords_and_are_summed():
    def numbered(prompts, completions, completion_ids, number, trainer_state, log_metric, **kwargs):
        assert prompts == [kit.PROMPTS[each]["prompt"] for each in number]
        assert completions == tiny.tokenizer().batch_decode(completion_ids, skip_special_tokens=True)
        seen.extend(number)
        log_metric("step_seen", trainer_state.global_step)
        return [10, None, 10, None]

    async def constant(completions):
        return torch.ones(len(completions))

    seen = []
    built = kit.looping(dataset=Dataset.from_list(kit.PROMPTS), reward_funcs=[numbered, constant], max_steps=5)
    built.train()
    assert (logged(built, "env/reward_mean"), logged(built, "rewards/numbered")) == ([6] * 5, [10] * 5)
    assert logged(built, "step_seen") == [0, 1, 2, 3, 4]
    assert len(set(seen[:16])) == 16
    assert seen[16:] != seen[:4]


@pytest.mark.parametrize("chat", [False, True])
def test_a_reward_model_scores_prompt_and_completion(tmp_path, chat):
    judge = AutoModelForSequenceClassification.from_config(tiny.model(num_labels=1).config).eval()
    judge.save_pretrained(tmp_path / "judge")
    (tokenizer := tiny.tokenizer()).save_pretrained(tmp_path / "judge")

    def alone(prompts, completions):
        whole = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        texts = tokenizer.apply_chat_template(whole, tokenize=False) if chat else whole
        return [judge(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]

    rows = [{"prompt": row["messages"][:1]} for row in tiny.chat_rows(8)] if chat else kit.PROMPTS
    built = kit.looping(
        dataset=rows, reward_funcs=[tmp_path / "judge" if chat else str(tmp_path / "judge"), alone], max_steps=2
    )
    built.train()
    assert logged(built, "rewards/judge") == pytest.approx(logged(built, "rewards/alone"), abs=1e-5)


def test_a_rollout_function_supplies_tokens_masks_and_side_inputs():
    def rollout(prompts, trainer):
        batch = kit.samples(trainer.state.global_step)
        return {
            "prompt_ids": [query.tolist() for query in batch["queries"]],
            "completion_ids": batch["responses"],
            "env_mask": masks(batch),
            "token_inputs": kit.token_inputs(batch),
            "earned": batch["scores"],
        }

    def masks(batch):
        return [[0] + [1] * (len(response) - 1) for response in batch["responses"]]

    settings = {"token_input_padding": kit.FILLERS, "max_steps": 2}
    settings |= {"rollout_func": rollout, "reward_funcs": lambda earned, **_: earned}
    (looped := kit.looping(kit.policy(base=kit.measured()), **settings)).train()
    by_hand = kit.looping(kit.policy(base=kit.measured()), **settings)
    for batch in map(kit.samples, range(2)):
        by_hand.step(**batch, response_masks=masks(batch), token_inputs=kit.token_inputs(batch))
    assert torch.equal(kit.weights(looped.model), kit.weights(by_hand.model))


def test_callbacks_hear_the_usual_events(tmp_path):
    listener = Listener()
    kit.looping(dataset=kit.PROMPTS[:8], max_steps=3, save_steps=2, output_dir=tmp_path, callbacks=[listener]).train()
    assert ", ".join(listener.heard) == (
        "init_end 0, train_begin 0, epoch_begin 0, step_begin 0, step_end 1, log 1, step_begin 1, step_end 2, log 2, "
        "save 2, epoch_end 2, epoch_begin 2, step_begin 2, step_end 3, log 3, save 3, epoch_end 3, train_end 3"
    )


def test_a_loop_of_ones_own_drives_callbacks_too():
    built, batch = kit.trainer(), kit.samples()
    built.add_callback(listener := Listener())
    built.log_stats(built.step(**batch), {}, batch["scores"])
    assert listener.heard == ["train_begin 0", "step_begin 0", "step_end 1", "log 1"]


def test_a_callback_can_stop_the_run_and_train_goes_on_from_there():
    class Stop(TrainerCallback):
        def on_log(self, args, state, control, **kwargs):
            control.should_training_stop |= state.global_step == 2

    (unbroken := kit.looping()).train()
    built = kit.looping(callbacks=[Stop])
    assert (built.train().global_step, built.train().global_step) == (2, 6)
    assert torch.equal(kit.weights(built.model), kit.weights(unbroken.model))
    with pytest.raises(UsageError, match="already taken its 6 steps"):
        built.train()


@pytest.mark.parametrize("route", [{"log_with": "tensorboard"}, {"callbacks": [TensorBoardCallback]}], ids=str)
def test_tensorboard_gets_every_step(tmp_path, route):
    built = kit.looping(output_dir=str(tmp_path), max_steps=3, **route)
    built.train()
    events = EventAccumulator(str(min(tmp_path.rglob("events.out*"), key=lambda path: len(path.parts)).parent)).Reload()
    (tag,) = [tag for tag in events.Tags()["scalars"] if tag.endswith("env/reward_mean")]
    assert [event.step for event in events.Scalars(tag)] == [1, 2, 3]
    assert [event.value for event in events.Scalars(tag)] == pytest.approx(logged(built, "env/reward_mean"))


def test_the_dataloader_serves_full_shuffled_batches_of_the_used_columns():
    rows = Dataset.from_list([{"input_ids": [index], "query": str(index), "note": ""} for index in range(10)])
    loader = kit.trainer(dataset=rows, data_collator=lambda rows: rows).dataloader
    first, second = ([row for batch in loader for row in batch] for _ in range(2))
    assert (len(loader), len({row["query"] for row in first})) == (2, 8)
    assert first != second
    assert first[0].keys() == {"input_ids", "query"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_funcs": None}, "needs a `dataset` and `reward_funcs`"),
        ({"dataset": [*kit.PROMPTS, {"body": "hello"}]}, "Row 18 of the dataset: it has no `prompt`"),
        ({"dataset": [*kit.PROMPTS, {"prompt": ""}]}, "Row 18 of the dataset: the query is empty"),
        ({"dataset": [*kit.PROMPTS, {"prompt": 7}]}, "Row 18 of the dataset: its prompt must be text"),
        ({"dataset": [*kit.PROMPTS, {"prompt": "a" * 252}]}, "Row 18 of the dataset: its 252 tokens and 5 new"),
        ({"token_input_padding": {"position_ids": 0}}, "from a `rollout_func`"),
        ({"rollout_func": lambda prompts, trainer: {"prompt_ids": prompts}}, "whose `completion_ids`"),
        ({"generation_kwargs": {"num_return_sequences": 2}}, "one response per row"),
        ({"reward_funcs": lambda **_: [1.0]}, "returned 1 values for 4"),
        ({"reward_funcs": lambda **_: 1.0}, "one number for each"),
        ({"reward_funcs": lambda **_: [0, math.nan, 0, 0]}, "Sample 1: the reward `<lambda>` is nan"),
        ({"reward_funcs": lambda **_: [0, 0, None, 0]}, "Sample 2: every reward function returned None"),
    ],
)
def test_a_run_that_cannot_work_ends_before_its_first_update(settings, message):
    built = kit.looping(**settings)
    with pytest.raises(UsageError, match=message):
        built.train()
    assert built.state.global_step == 0


def test_a_rollout_function_gets_the_columns_that_it_names():
    def rollout(prompts, trainer, input_ids):
        return {"prompt_ids": input_ids, "completion_ids": [[9, 8]] * len(prompts)}

    built = kit.looping(dataset=[{"input_ids": [1, 7, 8], "other": 0}] * 4, rollout_func=rollout, max_steps=1)
    assert built.train().metrics["tokens/queries_len_mean"] == 3


def test_the_padding_of_a_tokenised_row_is_no_part_of_its_prompt():
    built = kit.looping(dataset=[{"input_ids": [0, 7, 8, 0], "attention_mask": [0, 1, 1, 0]}] * 4, max_steps=1)
    assert built.train().metrics["tokens/queries_len_mean"] == 2


def test_a_rows_tools_and_template_options_reach_its_query():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ tools[0].function.name }}{{ mood }}" + tokenizer.chat_template
    row = {"prompt": [{"role": "user", "content": "Is it warm?"}], "chat_template_kwargs": {"mood": " calm "}}
    row["tools"] = [{"type": "function", "function": {"name": "weather"}}]
    built, queries = kit.looping(dataset=[row] * 4, tokenizer=tokenizer, max_steps=1), []
    embeddings = built.model.pretrained_model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: queries.append(tokenizer.decode(args[0][0])))
    built.train()
    assert queries[0].startswith("weather calm ")


def test_a_reward_model_may_have_an_adapter_and_a_short_context(tmp_path):
    folder = tiny.save_model(tmp_path, "bert", num_labels=1, max_position_embeddings=6)
    judge = tiny.with_lora(AutoModelForSequenceClassification.from_pretrained(folder))
    with pytest.warns(UserWarning, match="only the last 6 tokens"):
        assert kit.looping(reward_funcs=judge, max_steps=1).train().metrics["env/reward_std"] > 0


def test_a_reward_model_that_was_saved_without_its_tokenizer_is_refused(tmp_path):
    tiny.model("bert", num_labels=1).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="Save the tokenizer beside the model"):
        kit.looping(reward_funcs=str(tmp_path))


def test_every_reward_counts_whatever_it_is_called():
    def constant(name, value):
        def reward(completions):
            return [value] * len(completions)

        reward.__name__ = name
        return reward

    rewards = [constant("tidy", 1), constant("tidy_3", 2), constant("tidy", 4)]
    metrics = kit.looping(reward_funcs=rewards, max_steps=1).train().metrics
    assert [metrics[f"rewards/{name}"] for name in ("tidy", "tidy_3", "tidy_2")] == [1, 2, 4]
    assert metrics["env/reward_mean"] == 7


def test_a_scripts_own_numbers_are_logged_whatever_their_type():
    built = kit.trainer()
    built.log_stats({"a": torch.tensor(1.0), "b": np.float32(2), "c": np.ones(1)}, {}, [1.0] * 4)
    assert [built.state.log_history[-1].get(key) for key in "abc"] == [1, 2, None]


def test_loggers_are_not_given_the_trackers_credentials():
    class Logger(TrainerCallback):
        def on_init_end(self, args, state, control, **kwargs):
            self.settings = args.to_dict()

    kit.trainer(callbacks=[logger := Logger()], tracker_kwargs={"comet_ml": {"api_key": "hunter2"}})
    assert "learning_rate" in logger.settings and "hunter2" not in str(logger.settings)
