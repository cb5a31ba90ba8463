"""Compares today's JSON values with released ones. Added keys are allowed everywhere."""

import json
import math
from pathlib import Path

FIXTURE_ARCHIVE = Path(__file__).with_name("fixtures.tar.xz")
SNAPSHOTS = Path(__file__).with_name("snapshots")

REMOVED_SUMMARY_KEYS = ("paper",)
"""Top-level keys of the released `summary.json` that were removed on purpose."""
CHANGED_ATTACKS = ("reduction",)
"""Attacks that make other trials than in the release. Only their stored records are compared."""


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def read_snapshot(name):
    return read_json(SNAPSHOTS / f"{name}.json")


def drop_removed_keys(summary):
    return {key: value for key, value in summary.items() if key not in REMOVED_SUMMARY_KEYS}


def drop_changed_attacks(value):
    """Return `value` without the keys and the exported rows of `CHANGED_ATTACKS`, at any depth."""
    if isinstance(value, list):
        return [
            row
            for row in value
            if not (isinstance(row, dict) and row.get("attack") in CHANGED_ATTACKS)
        ]
    if isinstance(value, dict):
        return {
            key: drop_changed_attacks(value[key]) for key in value if key not in CHANGED_ATTACKS
        }
    return value


def find_differences(expected, actual, tolerance=0.0, path="$"):
    """Yield a message for each value of `expected` that is missing or different in `actual`.

    `tolerance` is both the absolute and the relative tolerance for floats.
    """
    match expected, actual:
        case dict(), dict():
            for key, value in expected.items():
                if key in actual:
                    yield from find_differences(value, actual[key], tolerance, f"{path}.{key}")
                else:
                    yield f"{path}.{key} is missing"
        case list(), list() if len(expected) == len(actual):
            for index, pair in enumerate(zip(expected, actual, strict=True)):
                yield from find_differences(*pair, tolerance, f"{path}[{index}]")
        case float(), float() if math.isclose(
            expected, actual, rel_tol=tolerance, abs_tol=tolerance
        ):
            pass
        case _ if expected != actual:
            yield f"{path} was {expected!r} and is {actual!r}"


def assert_superset(actual, expected, tolerance=0.0):
    differences = list(find_differences(expected, actual, tolerance))
    assert not differences, "\n".join(differences)


def list_key_paths(value, path="$"):
    """Return the sorted paths of all keys in `value`. All items of a list share the index `[]`."""
    paths = set()
    if isinstance(value, dict):
        for key, item in value.items():
            paths |= {f"{path}.{key}", *list_key_paths(item, f"{path}.{key}")}
    elif isinstance(value, list):
        for item in value:
            paths.update(list_key_paths(item, f"{path}[]"))
    return sorted(paths)


def assert_has_keys(actual, expected_paths):
    missing_paths = sorted(set(expected_paths) - set(list_key_paths(actual)))
    assert not missing_paths, f"missing keys: {missing_paths}"
