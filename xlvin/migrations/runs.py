"""Upgrade the `settings.json` of a run directory."""

from typing import Any


def upgrade_run_settings(settings_json: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Convert format 1, which stores the checkpoint's counters in `settings.json`, to format 2, which does not.

    :param settings_json: The parsed file. It is not modified.
    :return: The content in format 2, and the removed counters `steps_taken` and `episodes`. For any other format,
        `settings_json` itself and None.
    :raises KeyError: If `format` is missing, or a counter is missing in format 1.
    """
    if settings_json["format"] != 1:
        return settings_json, None
    upgraded = {**settings_json, "format": 2}
    counters = {name: upgraded.pop(name) for name in ("steps_taken", "episodes")}
    return upgraded, counters
