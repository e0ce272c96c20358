"""What a crash or a bad disk does to a file."""

import os


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def zero_middle(path):
    """The size stays, and so do a header at the start and an index at the end."""
    content = bytearray(before := path.read_bytes())
    start, length = len(content) // 2, len(content) // 8
    content[start : start + length] = bytes(length)
    assert content != before
    path.write_bytes(content)
