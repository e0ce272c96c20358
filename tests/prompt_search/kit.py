"""A toy search: the target labels a number rightly only as often as its prompt has the letter z."""

import re
import zlib

import torch
from accelerate.state import AcceleratorState

from hfplugins import StablePromptConfig, StablePromptTrainer
from tests import tiny
from tests.ppo import kit

LENGTH = 4
BEST = "z" * LENGTH
PER_INPUT = {"per_input": True, "seed_prompts": ["Label it."], "meta_prompt": "{prompt} {input}"}
UNTRAINED = {"learning_rate": None, "check_every": 5, "min_prompt_chars": 10, "ppo_kwargs": {}}  # the config's defaults
_CONSTRUCTOR = ("train_dataset", "eval_dataset", "test_dataset", "callbacks", "target_processing_class", "peft_config")


def rows(start, stop):
    return [{"input": str(n), "output": "odd" if n % 2 else "even"} for n in range(start, stop)]


def served(texts):
    answers = []
    for text in texts:
        prompt, number = re.fullmatch(r"(.*?)\n?Input : (\d+)\nOutput : ", text, re.DOTALL).groups()
        right = int(number) // 2 % LENGTH < prompt.count("z")
        answers.append("It is odd." if int(number) % 2 == right else "Even!")
    return answers


def fickle(texts):
    """Any two prompts are likely to differ in score, so that even a random agent has something to learn from."""
    return ["odd" if zlib.crc32(text.encode()) % 3 else "even" for text in texts]


class Counting:
    def __init__(self):
        self.texts = []

    def __call__(self, texts):
        self.texts += texts
        return served(texts)


class Interrupted(Counting):
    """It fails while `due()` holds."""

    def __call__(self, texts):
        if self.due():
            raise ConnectionError("down")
        return super().__call__(texts)


def agent(letters="abcdefgz", **options):
    """It writes only these letters, and never stops by itself."""
    model = kit.policy(**options)
    bias = torch.full((tiny.VOCABULARY,), -1e4)
    bias[tiny.tokenizer().encode(letters)] = 0
    head = model.pretrained_model.get_output_embeddings()
    head.register_forward_hook(lambda head, args, logits: logits + bias.to(logits.device))
    return model


def trainer(model=None, target=served, **settings):
    """`settings` are fields of the config and arguments of the constructor. It trains, but for `UNTRAINED`."""
    AcceleratorState._reset_state(reset_partial_state=True)
    arguments = {"train_dataset": rows(0, 24), "eval_dataset": rows(24, 32), "test_dataset": rows(32, 48)}
    arguments |= {key: settings.pop(key) for key in _CONSTRUCTOR if key in settings}
    defaults = {"max_steps": 4, "check_every": 2, "learning_rate": 1e-2, "num_demonstrations": 1}
    defaults |= {"max_prompt_tokens": LENGTH, "min_prompt_chars": 1, "meta_prompt": "{examples}"}
    defaults |= {"ppo_kwargs": {"ppo_epochs": 1}}
    config = StablePromptConfig(**defaults | settings)
    model = agent() if model is None else model
    return StablePromptTrainer(model, target, config, processing_class=tiny.tokenizer(), **arguments)


def entry(built, source):
    return next(each for each in built.prompts if each["source"] == source)


def logged(built, key):
    return [line[key] for line in built.state.log_history if key in line]
