"""A task's rows as tokens, checked against the model's length before the model is needed."""

from typing import Any

from ..core.errors import UsageError
from .config import ContextTuningConfig
from .formatting import Context, Example, Format
from .rows import Row, read_rows


class Task:
    def __init__(self, train_dataset: Any, tokenizer: Any, args: ContextTuningConfig, model_config: Any) -> None:
        self.format = Format(tokenizer, args)
        self.rows = read_rows("train_dataset", train_dataset, labelled=True)
        demonstrations = self.format.demonstrations("train_dataset", self.rows)
        self.context = Context(self.format, demonstrations, args, model_config)
        self.context.require_room("train_dataset", demonstrations)
        self._answers_end = bool(self.format.stop) or args.use_chat_template

    def queries(self, name: str, dataset: Any, *, labelled: bool = False) -> tuple[list[Row], list[Example]]:
        rows = read_rows(name, dataset, labelled=labelled)
        if labelled and not rows[0].options and not self._answers_end:
            raise UsageError(
                f"The rows of `{name}` have no `options`, so their answers are generated, and a space does not show "
                'where one ends. Add options, or set `example_separator="\\n"` or `use_chat_template`.'
            )
        examples = self.format.queries(name, rows)
        self.context.require_room(name, examples)
        return rows, examples
