"""The ways of finding a prompt that are compared. All have the same two models, rows and number of calls."""

import dataclasses
from collections.abc import Sequence
from functools import cache
from typing import Any

import gepa
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, set_seed

from hfplugins import StablePromptConfig, StablePromptTrainer
from hfplugins.prompt_search.config import ppo_config
from hfplugins.prompt_search.local_target import LocalTarget
from hfplugins.prompt_search.task import Example

from .. import record
from .data import Rows, Splits

AGENT, TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct", "google/flan-t5-base"
SETTINGS: dict[str, Any] = {  # cut down for a CPU. All others are the defaults
    "task": "generation",
    "max_target_calls": 500,
    "max_prompt_tokens": 16,
    "max_answer_tokens": 6,
    "prompts_per_step": 8,
    "queue_size": 3,
    "target_batch_size": 32,
}
CHECKS = {"check_every": 3, "check_rows": 16}  # of a search that trains
CONFIG = StablePromptConfig(**SETTINGS)
TEMPERATURE = ppo_config(CONFIG).temperature
GEPA_START = "Give the output for the input."
# With its own, longer template, GEPA and this agent scored 0 on each tuning task.
GEPA_TEMPLATE = (
    "An assistant followed this instruction: <curr_param>\n\n<side_info>\n"
    "Write a better instruction, under which it gives the correct answers. State it in a sentence or two."
)

Found = dict[str, Any]  # the `prompt`, and what the search says of itself


@cache
def target() -> LocalTarget:
    return LocalTarget(*_target_model(), CONFIG)


def examples(rows: Rows) -> list[Example]:
    return [Example(row["input"], tuple(dict.fromkeys([row["output"], *filter(None, row["answers"])]))) for row in rows]


def stable_prompt(rows: Splits, seed: int, *, text_only: bool = False, **settings: Any) -> Found:
    """With `text_only` the target is a function, which gives no log-probabilities."""
    config, (model, tokenizer) = dataclasses.replace(CONFIG, seed=seed, **settings), _target_model()
    trainer = StablePromptTrainer(
        _agent(),
        _answers if text_only else model,
        config,
        rows.train,
        rows.validation,
        target_processing_class=tokenizer,
    )
    trainer.train()
    best, log = trainer.prompts[0], trainer.state.log_history
    return {
        "prompt": best["prompt"],
        "source": best["source"],
        "training_steps": sum("ppo/loss/total" in line for line in log),
        "sample_scores": [round(line["search/score"], 2) for line in log if "search/score" in line],
    }


def reflective(rows: Splits, seed: int) -> Found:
    """GEPA, with the agent as its reflection model. It stops after the round that passes the limit."""
    set_seed(seed)
    agent, tokenizer = _agent(), AutoTokenizer.from_pretrained(AGENT)

    def reflect(request: str) -> str:
        # Without the start of a reply, so small a model spends its tokens on a preamble.
        chat = [{"role": "user", "content": request}, {"role": "assistant", "content": CONFIG.assistant_prefix}]
        inputs = tokenizer.apply_chat_template(chat, continue_final_message=True, return_tensors="pt")
        tokens = agent.generate(
            **inputs, do_sample=True, top_k=0, temperature=TEMPERATURE, max_new_tokens=CONFIG.max_prompt_tokens
        )
        return tokenizer.decode(tokens[0, inputs["input_ids"].size(1) :], skip_special_tokens=True)

    result: Any = gepa.optimize(
        {"prompt": GEPA_START},
        examples(rows.train),
        examples(rows.validation),
        adapter=_GepaAdapter(),
        reflection_lm=reflect,
        max_metric_calls=CONFIG.max_target_calls,
        reflection_minibatch_size=8,
        reflection_prompt_template=GEPA_TEMPLATE,
        cache_evaluation=True,
        seed=seed,
    )
    return {"prompt": result.best_candidate["prompt"], "candidates": result.num_candidates}


class _GepaAdapter:
    """Gives GEPA our template and metric, and as feedback the right answer."""

    propose_new_texts = None

    def evaluate(self, batch: list[Example], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        answers = _answers([target().text(candidate["prompt"], example) for example in batch])
        scores = [each.score for each in map(target().grade, answers, batch) if each]
        records = [
            {"Input": example.input, "Answer": answer, "Correct answer": example.answers[0]}
            for example, answer in zip(batch, answers, strict=True)
        ]
        return gepa.EvaluationBatch(outputs=answers, scores=scores, trajectories=records if capture_traces else None)

    def make_reflective_dataset(self, candidate: Any, evaluated: Any, names: list[str]) -> Any:
        return dict.fromkeys(names, evaluated.trajectories)


def _answers(texts: Sequence[str]) -> list[str]:
    return [answer or "(nothing)" for answer in target().answers(texts)]  # a blank would count as an outage


def _agent() -> Any:
    return AutoModelForCausalLM.from_pretrained(AGENT, dtype=record.DTYPE)


@cache
def _target_model() -> tuple[Any, Any]:
    return AutoModelForSeq2SeqLM.from_pretrained(TARGET, dtype=record.DTYPE), AutoTokenizer.from_pretrained(TARGET)
