"""One Arrow type for values that are seen one at a time. `datasets` would choose it from the first batch alone."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from datasets import Features, Json, List, Value

from ..errors import UsageError

# None while only nulls were seen, a scalar's type, a list of one shape, a dict of shapes, or `Json`.
Shape = Any

_SCALARS = {str: "string", bool: "bool", int: "int64", float: "float64"}
_NUMBERS = ((int, float), (float, int))
_MOST_LEVELS = 32  # Arrow reads back no more than 64


def widened(shape: Shape, value: Any, level: int = 0) -> Shape:
    """Objects whose keys differ, as tool calls do, become JSON, so that they are not padded with nulls."""
    kind = type(value)
    if value is None or shape is Json:
        return shape
    if kind is int and not -(2**63) <= value < 2**63:
        raise UsageError(f"the number {value!s:.40} is too large for a table. Put it in quotes")
    if kind in _SCALARS:
        return kind if shape is None or shape is kind else float if (shape, kind) in _NUMBERS else Json
    if level == _MOST_LEVELS:
        return Json
    if kind is list and (shape is None or isinstance(shape, list)):
        inner = shape and shape[0]
        for item in (min(value), max(value)) if set(map(type, value)) == {int} else value:
            inner = widened(inner, item, level + 1)
        return [inner]
    if kind is dict and value and (shape is None or (isinstance(shape, dict) and shape.keys() == value.keys())):
        return {key: widened(shape and shape[key], value[key], level + 1) for key in shape or value}
    return Json


def features_of(shapes: Mapping[str, Shape]) -> Features:
    return Features({column: _feature(shape, Json()) for column, shape in shapes.items()})


def table_of(rows: Sequence[Mapping[str, Any]], shapes: Mapping[str, Shape]) -> pa.Table:
    as_text = Features({column: _feature(shape, Value("string")) for column, shape in shapes.items()})
    columns = {column: [row.get(column) for row in rows] for column in shapes}
    for column, shape in shapes.items():
        if _holds(shape, Json) or _holds(shape, float):
            columns[column] = [_stored(value, shape) for value in columns[column]]
    return pa.table(columns, as_text.arrow_schema).cast(features_of(shapes).arrow_schema)


def _feature(shape: Shape, mixed: Any) -> Any:
    if isinstance(shape, list):
        return List(_feature(shape[0], mixed))
    if isinstance(shape, dict):
        return {key: _feature(inner, mixed) for key, inner in shape.items()}
    return mixed if shape is Json else Value(_SCALARS[shape or str])  # Arrow miscasts lists of its null type


def _holds(shape: Shape, leaf: Shape) -> bool:
    inner = shape.values() if isinstance(shape, dict) else shape if isinstance(shape, list) else ()
    return shape is leaf or any(_holds(each, leaf) for each in inner)


def _stored(value: Any, shape: Shape) -> Any:
    """Text is quoted too. `datasets` would leave "12" as it is, and read it back as a number."""
    if value is None:
        return None
    if isinstance(shape, list):
        return [_stored(item, shape[0]) for item in value]
    if isinstance(shape, dict):
        return {key: _stored(value[key], inner) for key, inner in shape.items()}
    return json.dumps(value, ensure_ascii=False) if shape is Json else float(value) if shape is float else value
