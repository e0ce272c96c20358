"""From messages to text. This is the only module that applies a chat template."""

import copy
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..errors import UsageError
from .reasoning import closing_of, reasoning_of, reasoning_off, reasoning_on, split_reasoning, trailing_markers
from .rows import Messages, Row, content_text, is_parts, shared_length

MARK = "PlaceholderZq"  # stands in for a text, to find where a template puts it
_content_forms: dict[str, set[type]] = {}  # by template: which of `str` and `list` it takes as a message's content


def text_tokenizer(processing_class: Any) -> Any:
    """The tokenizer to hand to `lm/`. That of a processor is a copy which renders, and saves, as the processor does."""
    if (inner := getattr(processing_class, "tokenizer", None)) is None or hasattr(processing_class, "get_vocab"):
        return processing_class
    tokenizer = copy.copy(inner)
    tokenizer.chat_template = processing_class.chat_template or inner.chat_template
    vars(tokenizer).update(processor=processing_class, save_pretrained=processing_class.save_pretrained)
    return tokenizer


def processor_of(tokenizer: Any) -> Any:
    """The processor that `text_tokenizer` was given, or None."""
    return vars(tokenizer).get("processor")


def render_as_written(tokenizer: Any, messages: Messages, **options: Any) -> str:
    """A chat as TRL's trainers render it. They change nothing, but give a processor each text as a list of parts."""
    return _apply(tokenizer, list(map(_in_parts, messages)) if processor_of(tokenizer) else messages, options)


def render_chat(tokenizer: Any, messages: Messages, **options: Any) -> str:
    """A chat as text. `options` are those of `apply_chat_template`, such as `add_generation_prompt` or `tools`.

    Templates differ in whether they take parts or strings, a call without `content`, and arguments as JSON text. The
    chat is spelt as this one needs. A refusal is a `UsageError`.
    """
    if any(map(_holds_json, messages)):
        with suppress(UsageError):
            if MARK in _apply(tokenizer, [_with_content(each, _marked) for each in messages], options):
                return _apply(tokenizer, messages, options)
        messages = [_with_content(each, _as_json_text) for each in messages]
    forms = content_forms(tokenizer, options.get("chat_template"))
    if list in forms and (processor_of(tokenizer) or str not in forms):
        messages = list(map(_in_parts, messages))
    elif list not in forms:
        messages = list(map(_in_one_string, messages))
    try:
        return _apply(tokenizer, messages, options)
    except UsageError:
        for spelling in (lambda arguments: arguments, _as_object, _as_json_text):
            with suppress(ValueError):
                return _apply(tokenizer, [_respelt(message, spelling) for message in messages], options)
        raise


def generation_prompt(
    tokenizer: Any, messages: Messages, options: Mapping[str, Any] | None = None, *, reasoning: bool = False
) -> str:
    """A chat up to the model's turn. The template's reasoning is switched off, unless `options` say how to reason.

    With `reasoning`, the template's own default holds.
    """
    options = options or {} if reasoning else reasoning_off(tokenizer, options)
    return render_chat(tokenizer, messages, **{"add_generation_prompt": True, **options})


def prompt_and_response(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> tuple[str, str]:
    """The generation prompt for a chat's last message, and the text with which a model would write that message.

    Many templates render a finished chat otherwise: without the reasoning that their prompt opens, say, or with the
    system message elsewhere. A model that is trained on that learns a context which inference never gives it.
    """
    prompt = generation_prompt(tokenizer, messages[:-1], options, reasoning=True)
    if (answered := render_chat(tokenizer, messages, **options)).startswith(prompt):
        return prompt, answered[len(prompt) :]
    header = prompt.removesuffix(markers := trailing_markers(prompt))
    body = answered[len(header) :] if answered.startswith(header) else _last_turn(tokenizer, messages, options)
    reasoning, answer = split_reasoning(body) if markers else ("", body)
    reasoning = reasoning or reasoning_of(messages[-1])
    if closing := closing_of(prompt):
        return prompt, reasoning + closing + answer
    if reasoning and (thinking := reasoning_on(tokenizer, options)) != options:
        return prompt_and_response(tokenizer, messages, thinking)
    return prompt, answer


def opening_turn(tokenizer: Any, messages: Messages, turn: int, options: Mapping[str, Any]) -> tuple[str, str]:
    """As `prompt_and_response`, for a greeting before any request, which has no generation prompt."""
    greeting = {**messages[turn], "content": MARK}
    rendered = render_chat(tokenizer, [*messages[:turn], greeting, *messages[turn + 1 :]], **options)
    before, found, after = rendered.partition(MARK)
    ending = render_chat(tokenizer, [{"role": "user", "content": "?"}, greeting], **options).rpartition(MARK)[2]
    return (before, content_text(messages[turn]) + _shared_start(ending, after)) if found else ("", "")


def content_forms(tokenizer: Any, template: str | None = None) -> set[type]:
    """Which of `str` and `list` the template takes as content. Given the other, it drops it or prints its `repr`."""
    if (key := str(template or tokenizer.chat_template)) not in _content_forms:
        chat: Messages = [{"role": role, "content": MARK} for role in ("user", "assistant")]
        _content_forms[key] = set()
        for form, messages in ((str, chat), (list, list(map(_in_parts, chat)))):
            with suppress(UsageError):
                text = _apply(tokenizer, messages, {"chat_template": template})
                if text.count(MARK) >= len(chat) and not re.search(rf"""text["']: ?["']{MARK}""", text):
                    _content_forms[key].add(form)
    return _content_forms[key]


def _apply(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> str:
    try:
        return tokenizer.apply_chat_template(list(messages), **{**options, "tokenize": False})
    except Exception as error:  # a template may raise anything
        roles = ", ".join(message["role"] for message in messages[:12]) + ", ..." * (len(messages) > 12)
        raise UsageError(f"the chat template refuses a conversation of the roles {roles}: {error}") from error


def _last_turn(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> str:
    """The text of the last message, found from the end of the one before it, whatever became of those further up."""
    context = [*messages[:-2], {**messages[-2], "content": MARK}]
    _, found, header = generation_prompt(tokenizer, context, options, reasoning=True).rpartition(MARK)
    _, again, rest = render_chat(tokenizer, [*context, messages[-1]], **options).rpartition(MARK)
    if not (found and again):
        raise UsageError(
            f"the chat template leaves out the {messages[-2]['role']} message before a response, so that cannot be "
            "told from its prompt. Pass tokenised rows with `labels`."
        )
    return rest[len(_shared_start(header.removesuffix(trailing_markers(header)), rest)) :]


def _shared_start(first: str, second: str) -> str:
    """Without the start of a marker in which they part, such as the `<t` of `<think>` and `<tool_call>`."""
    shared = first[: shared_length(first, second)]
    return shared if shared == first else re.sub(r"[<\[][^<>\[\]]*\Z", "", shared)


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _in_one_string(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not is_parts(message.get("content")):
        return message
    thinks = any(part["type"] == "thinking" for part in message["content"])
    return {**message, "content": content_text(message)} | (
        {"reasoning_content": reasoning_of(message)} if thinks else {}
    )


def _holds_json(message: Mapping[str, Any]) -> bool:
    """Whether it is a tool's result as an object, which many templates drop."""
    return message["role"] != "assistant" and not (
        isinstance(content := message.get("content", ""), str) or is_parts(content)
    )


def _with_content(message: Mapping[str, Any], change: Callable[[Any], Any]) -> Mapping[str, Any]:
    return {**message, "content": change(message["content"])} if _holds_json(message) else message


def _marked(content: Any) -> Any:
    return marked_json(content, MARK)


def marked_json(value: Any, mark: str) -> Any:
    """A value of the same kind that also holds `mark`."""
    if isinstance(value, Mapping):
        return {**value, "mark": mark}
    return [*value[:-1], marked_json(value[-1], mark)] if isinstance(value, list) and value else f"{value}{mark}"


def _respelt(message: Mapping[str, Any], spelling: Callable[[Any], Any]) -> Row:
    def call(given: Row) -> Row:
        if "function" in given:
            return {**given, "function": call(given["function"])}
        return {**given, "arguments": spelling(given.get("arguments", {}))}

    calls = {"tool_calls": list(map(call, message["tool_calls"]))} if message.get("tool_calls") else {}
    return {"content": "", **message, **calls}


def _as_object(arguments: Any) -> Any:
    return json.loads(arguments) if isinstance(arguments, str) else arguments


def _as_json_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
