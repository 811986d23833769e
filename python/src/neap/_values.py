"""Turning an option's value into the API's form. Its declared type says how."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta, timezone
from typing import Literal, SupportsIndex, get_args, get_origin

from ._options import Duration, Jobs, Size, Word

SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:B|([KMGTP])I?B?)", re.ASCII)
MAX_SIZE = 1 << 52


def convert(name: str, value: object, declared: object) -> object:
    if get_origin(declared) is Literal:
        if value not in get_args(declared):
            raise ValueError(f"{name} cannot be {value!r}; choose from {', '.join(map(repr, get_args(declared)))}")
        return value
    return CONVERTERS[declared](name, value)


def text(value: str) -> str | list[int]:
    """The API takes text that is not UTF-8 as an array of bytes."""
    data = os.fsencode(value)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def word(name: str, value: object) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise _wrong(name, value, "a string or a path")
    return os.fsdecode(value)


def job_name(name: str, value: object) -> int | str:
    found = getattr(value, "id", value)
    if isinstance(found, bool) or not isinstance(found, (int, str)) or found == "":
        raise _wrong(name, value, "a job, its id or a model's name")
    return found


def _wrong(name: str, value: object, wanted: str) -> TypeError:
    return TypeError(f"{name} cannot be {value!r}; give {wanted}")


def _exactly(kind: type, wanted: str) -> Callable[[str, object], object]:
    def check(name: str, value: object) -> object:
        if not isinstance(value, kind):
            raise _wrong(name, value, wanted)
        return value

    return check


def _count(name: str, value: object) -> int:
    # NumPy's integers are no `int`, but can be an index.
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise _wrong(name, value, "a whole number")
    if (count := value.__index__()) < 0:
        raise ValueError(f"{name} cannot be {value}; give 0 or more")
    return count


def _size(name: str, value: object) -> int:
    """Every unit is a power of 1024."""
    if isinstance(value, str) and (found := SIZE.fullmatch(value.strip().upper())):
        size = float(found[1]) * (1 << 10 * " KMGTP".index(found[2] or " "))
    # Nobody wants 16 bytes, so a small number has lost its unit.
    elif value in (0, "0") or (isinstance(value, int) and value >= 1 << 20):
        size = value if isinstance(value, int) else 0
    else:
        raise ValueError(f"{name} cannot be {value!r}; write a size with a unit, like '512M' or '16G'")
    if size > MAX_SIZE:
        raise ValueError(f"{name} cannot be {value!r}; give at most '4P'")
    return math.ceil(size)


def _duration(name: str, value: object) -> str:
    if isinstance(value, timedelta) and value >= timedelta(0):
        return f"{math.ceil(value / timedelta(milliseconds=1))}ms"
    if not isinstance(value, str):
        raise _wrong(name, value, "a duration with a unit, like '90s' or '6h', or a positive timedelta")
    return value


def _moment(name: str, value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    return f"+{_duration(name, value)}" if isinstance(value, timedelta) else _duration(name, value)


def _path(name: str, value: object) -> str:
    path = word(name, value)
    return os.path.expanduser(path) if path == "~" or path.startswith("~/") else path


def _list_of(each: Callable[[str, object], object]) -> Callable[[str, object], object]:
    def convert_all(name: str, value: object) -> object:
        values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return [each(name, one) for one in values]

    return convert_all


def _variables(name: str, value: object) -> object:
    if not isinstance(value, Mapping):
        raise _wrong(name, value, "a dict, like {'SEED': '1'}")
    return [
        [text(word("a variable's name", key)), None if given is None else text(word(f"{name}[{key!r}]", given))]
        for key, given in value.items()
    ]


CONVERTERS: dict[object, Callable[[str, object], object]] = {
    int: _count,
    str: _exactly(str, "a string"),
    bool: _exactly(bool, "True or False"),
    Size: _size,
    Duration: _duration,
    str | datetime | timedelta: _moment,
    Word: _path,
    Sequence[str]: _list_of(word),
    Jobs: _list_of(job_name),
    Mapping[str, Word | None]: _variables,
}
