"""A plugin that writes down the tokens that a framework trains on, and those that plugins use."""

from hfplugins import Plugin


def rows_of(batch):
    columns = (batch[key].tolist() for key in ("input_ids", "labels", "attention_mask"))
    for tokens, labels, mask in zip(*columns, strict=True):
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


class Drawer(Plugin):
    """Writes down the first micro-batch of some rows of tokens."""

    def setup(self, host):
        rows = [{"input_ids": [7, 8, 9], "labels": [-100, 8, 9]}] * 3
        host.write("drawn.json", {"tokens": host.side_data(rows).draw(1)[0]["input_ids"].tolist()})
