"""Format 1, read as format 2. Its shards are segments as they stand, so the first write copies none of them."""

from typing import Any


def from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """The manifest that describes the same files. It has no log, and its names are still in its catalog."""
    kinds = {shard["kind"] for shard in old["shards"]}
    defaults, reject = old["defaults"], old["rejection"]["share"]
    return {
        "identity": old["version"],
        "version": old["version"],
        "log": None,
        "pipeline": old["intake"],
        "geometry": {"normalize": old["normalize"], "kind": kinds.pop() if len(kinds) == 1 else "auto", "nlist": None},
        "fields": [""] if "names" in old["catalog"]["files"] else [],
        "settings": {"defaults": defaults, "reject": reject, "threshold": defaults["max_distance"] if reject else None},
        "drift": [0.0, 0.0],
        "parts": {"catalog": old["catalog"], "space": old["space"]},
        "segments": [
            {
                "kind": shard["kind"],
                "trained": old["catalog"]["files"]["positions"]["shape"][0] - 1,
                "parts": {"engine": {"settings": shard["settings"], "files": shard["files"]}},
            }
            for shard in old["shards"]
        ],
    }
