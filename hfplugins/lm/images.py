"""Chats with images as rows to train on. They are processed batch by batch, since pixels take much memory."""

from typing import Any

import torch
from transformers.image_utils import load_image

from ..errors import UsageError
from .chat_checks import check_chat
from .chat_template import processor_of, prompt_and_response
from .rows import IGNORE, Row, is_parts, refuse_media, shared_length, template_options
from .tokenization import encode_chat, refuse_undesirable


def has_images(row: Row) -> bool:
    messages = [each for key in ("messages", "prompt") if isinstance(row.get(key), list) for each in row[key]]
    return row.get("image") is not None or bool(row.get("images")) or any(map(_image_parts, messages))


def image_rows(tokenizer: Any, template: str | None, row: Row) -> list[Row]:
    """For each response of a standard row, its `prompt` and `response` as text, and the `images` before it."""
    refuse_undesirable(row)
    refuse_media({key: row.get(key) for key in ("audio", "video", "videos")})
    given = [row["image"]] if "image" in row else list(row.get("images", ()))
    prompt, rest = (row["prompt"], row["completion"]) if "completion" in row else ([], row.get("messages", row["text"]))
    if isinstance(rest, str) and isinstance(prompt or "", str):  # which has the images' tokens in its text
        ending = "" if rest.endswith(tokenizer.eos_token) else tokenizer.eos_token
        return [{"prompt": prompt or "", "response": rest + ending, "images": given}]
    if not (isinstance(prompt, list) and isinstance(rest, list)):
        raise UsageError("`prompt` and `completion` must both be strings or both be lists of messages.")
    messages = _with_placeholders(prompt + rest, len(given))
    parts = [part for message in messages for part in _image_parts(message)]
    images = given or [part.get("image") or part.get("url") or part.get("path") for part in parts]
    if len(images) != len(parts) or any(image is None for image in images):
        raise UsageError(f"it has {len(given)} images, and its messages have a place for {len(parts)}.")
    check_chat(tokenizer, messages, options := {"chat_template": template, **template_options(row)})
    rows = []
    for turn in range(max(len(prompt), 1), len(messages)):
        if messages[turn]["role"] == "assistant":
            before, response = prompt_and_response(tokenizer, messages[: turn + 1], options)
            shown = sum(len(_image_parts(message)) for message in messages[:turn])
            rows.append({"prompt": before, "response": response, "images": images[:shown]})
    return rows


def collate_with_images(tokenizer: Any, rows: list[Row]) -> dict[str, Any]:
    """A batch of `image_rows`, with labels on the responses."""
    texts = [row["prompt"] + row["response"] for row in rows]
    images = [list(map(load_image, row["images"])) for row in rows]
    has_bos = bool(tokenizer.bos_token) and texts[0].startswith(tokenizer.bos_token)
    options = {"padding": True, "padding_side": "right", "add_special_tokens": not has_bos, "return_tensors": "pt"}
    batch = dict(processor_of(tokenizer)(text=texts, images=images if any(images) else None, **options))
    labels = torch.full_like(batch["input_ids"], IGNORE)
    for index, (row, text, end) in enumerate(zip(rows, texts, batch["attention_mask"].sum(1).tolist(), strict=True)):
        tokens = encode_chat(tokenizer, text)  # counted from the end, as the processor expands each image
        start = end - len(tokens) + shared_length(encode_chat(tokenizer, row["prompt"]), tokens)
        labels[index, start:end] = batch["input_ids"][index, start:end]
    return batch | {"labels": labels}


def _image_parts(message: Row) -> list[Row]:
    return [part for part in message["content"] if part["type"] == "image"] if is_parts(message.get("content")) else []


def _with_placeholders(messages: list[Row], count: int) -> list[Row]:
    """As in TRL, images that have no place go before the first request."""
    first = next((turn for turn, message in enumerate(messages) if message["role"] == "user"), None)
    if first is None or any(map(_image_parts, messages)):
        return messages
    content = messages[first]["content"]
    parts = [{"type": "image"}] * count + (content if is_parts(content) else [{"type": "text", "text": content}])
    return [*messages[:first], messages[first] | {"content": parts}, *messages[first + 1 :]]
