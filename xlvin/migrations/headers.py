"""Upgrade the JSON headers of executors and saved models. A header of any other format is returned unchanged."""

from typing import Any


def upgrade_executor_header(header: dict[str, Any]) -> dict[str, Any]:
    """Return `header` in format 2. Format 1 held only value-iteration executors, with no hidden layer or biases."""
    if header["format"] != 1:
        return header
    # An empty "coding" selects the value encoding of value iteration. "error" is the relative error of its values,
    # which format 1 did not record.
    return {"hidden": 0, "biases": False, "coding": {}, "error": 0.0, **header, "format": 2}


def upgrade_model_header(header: dict[str, Any]) -> dict[str, Any]:
    """Return `header` in format 2. Format 1 always expanded every action, which is `proposal="all"`."""
    if header["format"] != 1:
        return header
    return {**header, "format": 2, "settings": {"proposal": "all", **header["settings"]}}
