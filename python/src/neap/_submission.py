"""Building the API's `Submission` from a command and its options."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from . import _caller, _values
from ._options import RangeOptions, ServingOptions, Word

RENAMED = {"memory": "memory_bytes", "gpu_memory": "gpu_memory_bytes", "chdir": "directory"}
TOTALS = [
    "processes",
    "processes_per_node",
    "processes_per_gpu",
    "cores_per_process",
    "gpus_per_process",
    "total_gpus",
    "cores_per_gpu",
    "memory_per_core",
    "memory_per_gpu",
    "all_memory",
]
GROUPS = {
    **dict.fromkeys(TOTALS, "totals"),
    **dict.fromkeys(RangeOptions.__annotations__, "range"),
    **dict.fromkeys(ServingOptions.__annotations__, "serving"),
}


def field_of(option: str) -> list[str]:
    """Returns the path of an option's field in a `Submission`."""
    return [GROUPS[option], option] if option in GROUPS else [RENAMED.get(option, option)]


def fields(options: Mapping[str, object], allowed: type) -> dict[str, Any]:
    """Checks options against the `TypedDict` that declares them. One whose value is `None` is left out."""
    declared = allowed.__annotations__
    body: dict[str, Any] = {}
    for name, value in options.items():
        if name not in declared:
            close = difflib.get_close_matches(name, declared, 1, 0.7)
            advice = f"did you mean {close[0]!r}?" if close else f"neap.{allowed.__name__} lists them"
            raise TypeError(f"there is no option {name!r} here; {advice}")
        if value is not None:
            *group, last = field_of(name)
            (body.setdefault(group[0], {}) if group else body)[last] = _values.convert(name, value, declared[name])
    return body


def build(command: Sequence[Word], options: Mapping[str, object], allowed: type) -> dict[str, Any]:
    body = fields(options, allowed)
    if isinstance(command, (str, bytes)) or not isinstance(command, Sequence):
        advice = "give a list like ['python', 'train.py'], or ['sh', '-c', LINE] for a shell"
        raise TypeError(f"the command cannot be {command!r}; {advice}")
    if command:
        body["command"] = [_values.text(_values.word("a word of the command", each)) for each in command]
    elif "image" not in body and body.get("run_on") != "none":
        raise ValueError("the job has no command; give one, or an `image` that has its own")
    for name in body.keys() & {"output", "error", "input"}:
        body[name] = _values.text(body[name])
    return {**body, **_inherited(body.get("directory"))}


def _inherited(chdir: str | None) -> dict[str, Any]:
    directory, variables = _caller.directory(chdir), _caller.environment()
    # A shell trusts PWD, and `os.chdir` does not update it.
    if chdir is not None or not _caller.is_here(variables.get("PWD", directory)):
        variables["PWD"] = directory
    return {
        "directory": _values.text(directory),
        "chosen": {"directory": chdir is not None},
        "environment": [[_values.text(name), _values.text(value)] for name, value in variables.items()],
        "umask": _caller.umask(),
    }
