"""The exceptions that xlvin raises, and shared parts of their messages."""

import traceback

# box2d-py has no wheel, and its build needs swig without declaring it, so pip's isolated build fails.
BOX2D_BUILD_COMMAND = "pip install swig setuptools && pip install --no-build-isolation box2d-py"


class XLVINError(Exception):
    """The base class of errors whose message is meant for the user. The command line prints it with no traceback."""


class InputError(XLVINError, ValueError):
    """An argument, a file or an env is invalid or unsupported."""


class ConvergenceError(XLVINError, RuntimeError):
    """A solver's values did not converge."""


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural, as in "1,000 episodes"."""
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def format_exit_call(error: SystemExit) -> str:
    """Return a sentence that gives the argument and the location of the `sys.exit` call that raised `error`."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"sys.exit({error.code!r}) was called in {frame.name}, at {frame.filename}:{frame.lineno}."


def format_missing_extra(feature: str, package: str, extra: str) -> str:
    """Return the message that `feature` requires `package`, with the command that installs xlvin's `extra`."""
    command = f"{BOX2D_BUILD_COMMAND} && " * (extra == "box2d") + f"pip install '.[{extra}]'"
    return f"{feature} requires {package}, which is not installed. In xlvin's source directory, run: {command}"
