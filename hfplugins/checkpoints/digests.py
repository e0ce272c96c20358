"""Digests of a dataset's values. They do not depend on its files, its chunks or the width of its types."""

from collections.abc import Collection

import pyarrow as pa
from datasets import Dataset
from pyarrow import compute
from xxhash import xxh3_64

_BATCH_ROWS = 1000


def column_digests(rows: Dataset, columns: Collection[str], ignored: Collection[str] = ()) -> dict[str, str]:
    """Of every row, in order, as stored and so without any transform. `ignored` are fields of nested values."""
    hashes = {name: xxh3_64() for name in sorted(columns)}
    if hashes:
        for table in rows.with_format("arrow", columns=list(hashes)).iter(_BATCH_ROWS):
            for name, state in hashes.items():
                _feed(state, table[name].combine_chunks(), ignored)
    return {name: state.hexdigest() for name, state in hashes.items()}


def _feed(state: xxh3_64, array: pa.Array, ignored: Collection[str]) -> None:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    state.update(array.is_null().to_numpy(zero_copy_only=False).tobytes())
    if len(array := array.drop_null() if array.null_count else array) == 0:
        return
    kind, types = array.type, pa.types
    if types.is_struct(kind):
        fields = dict(zip(kind.names, array.flatten(), strict=True))
        # An image or a sound has the path at which this machine keeps it.
        for name in sorted(fields.keys() - set(ignored) - ({"path"} if "bytes" in fields else set())):
            state.update(name.encode())
            _feed(state, fields[name], ignored)
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        _feed(state, compute.list_value_length(array), ignored)
        _feed(state, array.flatten(), ignored)
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        _, offsets, data = (texts := array.cast(pa.large_binary())).buffers()
        ends = memoryview(offsets).cast("B").cast("q")[texts.offset :]
        _feed(state, compute.binary_length(texts), ignored)
        state.update(memoryview(data or b"")[ends[0] : ends[len(texts)]])
    elif types.is_integer(kind) or types.is_floating(kind):
        state.update(array.to_numpy().astype("<i8" if types.is_integer(kind) else "<f8").tobytes())
    else:
        state.update(repr(array.to_pylist()).encode())
