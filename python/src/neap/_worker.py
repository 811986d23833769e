"""Runs one call on a node. It is copied beside the call, so the node needs cloudpickle but not this package."""

import json
import os
import pickle
import sys
import traceback
from typing import Any


def main(folder: str) -> int:
    with open(os.path.join(folder, "call"), "rb") as file:
        caller = json.loads(file.readline())
        if caller["version"] != (version := "{}.{}".format(*sys.version_info)):
            sys.exit(f"this is Python {version}, and the call is from {caller['version']}; use the same on the nodes")
        # Another installation has libraries of its own, which must come first.
        sys.path[:] = caller["path"] if caller["python"] == sys.executable else sys.path[1:] + caller["path"]
        try:
            function, args, kwargs = pickle.load(file)
            save(folder, None, function(*args, **kwargs))
        except BaseException as error:  # noqa: BLE001 - the caller raises it again
            trace = traceback.format_exc()
            try:
                save(folder, trace, error)
            except Exception:  # noqa: BLE001 - pickling may raise anything
                save(folder, trace, None)
            print(trace, end="", file=sys.stderr)
            # The job fails too, so that `retries` and dependencies work.
            return 1
    return 0


def save(folder: str, trace: "str | None", value: Any) -> None:
    """Each attempt has its own file, so that what an earlier one left is never taken for the outcome."""
    import cloudpickle  # type: ignore[import-untyped, import-not-found, unused-ignore]

    path = os.path.join(folder, f"{'returned' if trace is None else 'raised'}-{PLACE}")
    draft = os.path.join(folder, f"draft-{PLACE}")
    with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(json.dumps(trace).encode() + b"\n")
        cloudpickle.dump(value, file)
    os.replace(draft, path)


if __name__ == "__main__":
    # The function may change the environment.
    PLACE = f"{os.environ['NEAP_ATTEMPT']}-{os.environ['NEAP_RANK']}"
    sys.exit(main(os.path.dirname(os.path.abspath(__file__))))
