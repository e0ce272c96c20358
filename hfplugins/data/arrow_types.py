"""Arrow types that give back each value as the file had it.

`datasets` would choose a type from the first batch alone, and read the text "12" in a mixed column as a number.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from datasets import Features, List, Value

from ..compat import Json
from ..errors import UsageError
from .json_rows import WrittenFloat

# What a column has held: None for nulls, a set of scalar types, a list of one shape, a dict of shapes, or `Json`.
Shape = Any

MOST_LEVELS = 32  # of lists and objects. Arrow reads back no more than 64
_MOST_LISTS_AROUND_JSON = 6  # each doubles the time that `datasets` takes to decode it
_LONG = "long"  # a whole number that a float would round
_TYPES = (("string", {str}), ("bool", {bool}), ("int64", {int, _LONG}), ("float64", {int, float}))
_TOKEN = Value("int64")  # long lists of them are not gone through
_SURROGATE = re.compile("[\ud800-\udfff]")


def widened(shape: Shape, value: Any, level: int = 0) -> Shape:
    """The shape that also holds `value`. Objects whose keys differ, as tool calls do, become JSON and get no nulls."""
    if value is None:
        return shape
    if not isinstance(value, list | dict):
        kind = _kind(value)
        return {kind} if shape is None else shape | {kind} if isinstance(shape, set) else Json
    if level == MOST_LEVELS:
        raise UsageError(f"the row is nested too deeply. The limit is {MOST_LEVELS} levels of lists and objects")
    if isinstance(value, list):
        inner = shape[0] if isinstance(shape, list) else None
        for item in (min(value), max(value)) if set(map(type, value)) == {int} else value:
            inner = widened(inner, item, level + 1)
        return [inner] if isinstance(shape, list | None) else Json
    fits = value and (shape is None or (isinstance(shape, dict) and shape.keys() == value.keys()))
    before = shape if fits and shape else dict.fromkeys(value)
    fields = {key: widened(inner, value[key], level + 1) for key, inner in before.items()}
    return fields if fits else Json


def _kind(value: Any) -> Any:
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        raise UsageError("a string holds half of a surrogate pair, as left by cutting an emoji")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise UsageError(f"the number {value!s:.40} is too large for a table. Put it in quotes")
    return float if type(value) is WrittenFloat else _LONG if type(value) is int and abs(value) > 2**53 else type(value)


def feature_of(shape: Shape, is_text: bool = False, lists: int = 0) -> Any:
    """In a column that is read as text, numbers with a point stay as written, and so do whole ones beside them."""
    if isinstance(shape, list):
        inner = feature_of(shape[0], is_text, lists + 1)
        return Json() if lists == _MOST_LISTS_AROUND_JSON and _has_json(inner) else List(inner)
    if isinstance(shape, dict):
        return {key: feature_of(inner, lists=lists) for key, inner in shape.items()}
    if shape is Json:
        return Json()
    if shape is None or (is_text and float in shape):  # Arrow miscasts lists of its null type
        return Value("string")
    return next((Value(name) for name, kinds in _TYPES if shape <= kinds), Json())


def table_of(rows: Sequence[Mapping[str, Any]], features: Features) -> pa.Table:
    columns = {name: [_stored(row.get(name), feature) for row in rows] for name, feature in features.items()}
    storage = Features({name: _storage(feature) for name, feature in features.items()})
    return pa.table(columns, storage.arrow_schema).cast(features.arrow_schema)


def _has_json(feature: Any) -> bool:
    return _storage(feature) != feature


def _storage(feature: Any) -> Any:
    """Arrow builds JSON only by a cast from strings."""
    if isinstance(feature, dict):
        return {key: _storage(inner) for key, inner in feature.items()}
    if isinstance(feature, List):
        return List(_storage(feature.feature))
    return Value("string") if isinstance(feature, Json) else feature


def _stored(value: Any, feature: Any) -> Any:
    if value is None:
        return None
    if isinstance(feature, dict):
        return {key: _stored(value[key], inner) for key, inner in feature.items()}
    if isinstance(feature, List):
        return value if feature.feature == _TOKEN else [_stored(item, feature.feature) for item in value]
    if isinstance(feature, Json):
        return json.dumps(value, ensure_ascii=False)
    if feature.dtype == "string" and isinstance(value, int | float):
        return None if math.isnan(value) else str(value)
    return value
