"""Make the modules that users refer to as `module:name` importable."""

import sys
from pathlib import Path


def add_working_directory_to_path(reference: str) -> None:
    """If `reference` is `module:name`, append the working directory to `sys.path`, as console scripts omit it."""
    if ":" in reference and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
