"""Short single-process runs of tiny models."""

import torch
import trl
from datasets import Dataset
from transformers import PrinterCallback, Trainer

from hfplugins import Plugin

from . import tiny


def trainer(folder, *callbacks, model=None, rows=None, eval_dataset=None, cls=Trainer, **arguments):
    built = cls(
        model=model or tiny.model(),
        args=tiny.arguments(folder, **arguments),
        data_collator=tiny.collate,
        train_dataset=rows or tiny.token_rows(16),
        eval_dataset=eval_dataset,
        processing_class=tiny.tokenizer(),
        callbacks=list(callbacks),
    )
    built.remove_callback(PrinterCallback)
    return built


def sft_trainer(folder, *callbacks, model=None, **arguments):
    return _trl(trl.SFTTrainer, trl.SFTConfig, tiny.text_rows(16), folder, callbacks, model or tiny.model(), arguments)


def dpo_trainer(folder, *callbacks, model=None, **arguments):
    model = model or tiny.model(lora=True)
    return _trl(trl.DPOTrainer, trl.DPOConfig, tiny.preference_rows(16), folder, callbacks, model, arguments)


def _trl(cls, config, rows, folder, callbacks, model, arguments):
    return cls(
        model=model,
        args=tiny.arguments(folder, config, **arguments),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        callbacks=list(callbacks),
    )


def weights(built):
    """The trainable weights of a trainer's model, as one vector on the CPU."""
    return torch.cat([p.detach().flatten() for p in built.model.parameters() if p.requires_grad]).cpu()


def trained(built):
    built.train()
    return weights(built)


def logged(built, key):
    return [line[key] for line in built.state.log_history if key in line]


def at_setup(built, function):
    """What `function(host)` returns when training begins."""
    results = []

    class AtSetup(Plugin):
        def setup(self, host):
            results.append(function(host))

    built.add_callback(AtSetup())
    built.args.max_steps = 1
    built.train()
    return results[0]


class BatchRecorder(Plugin):
    """Keeps every micro-batch that is trained on."""

    def __init__(self):
        self.batches = []

    def before_pass(self, host, batch):
        self.batches.append(batch)
