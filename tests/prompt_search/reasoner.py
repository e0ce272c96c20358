"""A model that is made to think aloud, and then to answer "odd", whatever it is asked."""

from hfplugins.compat import CACHE
from tests import tiny

THOUGHT = "even, even, even?"
OPENINGS = {
    "opened by the model": "",
    "opened by the prompt": "{{ '<think>\\n' }}",
    "with a switch": "{{ '<think></think>' if enable_thinking is false else '<think>' }}",
}


def tokenizer(opening=""):
    built = tiny.tokenizer()
    built.add_tokens(["<think>", "</think>"], special_tokens=True)
    built.chat_template = tiny.CHAT_TEMPLATE.replace("%}<assistant>{%", "%}<assistant>" + opening + "{%")
    return built


def model(*, ends=True, **config):
    """Unless it `ends`, it thinks for ever."""
    built, words, rows = tiny.model(vocab_size=tiny.VOCABULARY + 2, **config), tokenizer(), []

    def following(tokens):
        reply = words.decode(tokens).rpartition("<assistant>")[2].replace("\n", "")
        if "</think>" in reply:
            script, done = "odd<eos>", reply.partition("</think>")[2]
        else:
            script, done = f"<think>{THOUGHT}</think>" if ends else "<think>" + "e" * 999, reply
        return words.encode(script[len(done) :][:9] if script.startswith(done) else "")[:1] or [tiny.EOS]

    def before(module, args, kwargs):
        ids, cache = kwargs["input_ids"], kwargs.get(CACHE)
        goes_on = cache is not None and cache.get_seq_length() and ids.size(1) == 1
        rows[:] = [old + new for old, new in zip(rows, ids.tolist(), strict=True)] if goes_on else ids.tolist()

    def after(module, args, kwargs, output):
        for row, logits in zip(rows, output.logits, strict=True):
            for place, own in enumerate(logits, len(row) - len(logits)):
                own[following(row[: place + 1])] += 30
                if "</think>" not in words.decode(row[: place + 1]):  # before it has thought, it leans the other way
                    own[words.encode("evn")] += 20

    built.register_forward_pre_hook(before, with_kwargs=True)
    built.register_forward_hook(after, with_kwargs=True)
    return built
