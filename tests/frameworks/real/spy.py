"""A plugin that writes down, inside a framework's process, the tokens that are trained on and those that plugins use."""

from hfplugins import Plugin


def rows_of(batch):
    for tokens, labels, mask in zip(*(batch[key].tolist() for key in ("input_ids", "labels", "attention_mask"))):
        length = sum(map(bool, mask))
        yield {"tokens": tokens[:length], "labels": labels[:length]}


class Spy(Plugin):
    def __init__(self, side_dataset):
        self.rows = side_dataset

    def setup(self, host):
        data = host.side_data(self.rows)
        side = [row for index in range(len(data)) for row in rows_of(data.collate([index]))]

        prompts = [host.answerer.tokens({"messages": row["messages"][:-1]}, 1) for row in self.rows]
        self.seen = {"side": side, "prompts": prompts, "trained": []}

    def review_batches(self, host, batches):
        self.seen["trained"] += (row for batch in batches for row in rows_of(batch))
        return batches

    def after_training(self, host):
        host.write("spy.json", self.seen)
