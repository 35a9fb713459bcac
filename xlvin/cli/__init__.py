"""The `xlvin` command. Each subcommand imports torch only when it runs, so that `--help` is fast."""

import sys
from typing import Annotated, NoReturn

import typer

from xlvin.cli.compare import compare
from xlvin.cli.evaluate import evaluate
from xlvin.cli.explain import explain
from xlvin.cli.export import export
from xlvin.cli.pretrain import pretrain
from xlvin.cli.train import train
from xlvin.cli.train_offline import train_offline
from xlvin.errors import XLVINError, format_exit_call
from xlvin.version import __version__

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (pretrain, train, train_offline, evaluate, compare, explain, export):
    app.command()(command)


@app.callback(invoke_without_command=True)
def print_version_or_help(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Planning for Stable-Baselines3 with a frozen neural executor."""
    if version or context.invoked_subcommand is None:
        print(f"xlvin {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run a command and exit the process. Invalid input prints one line on standard error, with no traceback.

    :param arguments: The command line without the program name. By default, `sys.argv[1:]`.
    """
    try:
        exit_code = app(arguments, prog_name="xlvin", standalone_mode=False)
    except typer.TyperException as error:
        _exit_with_error(error.format_message(), 2)
    except (XLVINError, OSError) as error:
        _exit_with_error(" ".join([str(error), *getattr(error, "__notes__", ())]), 1)
    except SystemExit as error:  # from `sys.exit` in an env or other imported code; the commands raise typer.Exit
        if isinstance(error.__context__, BrokenPipeError):  # typer's reaction to a closed standard output
            raise
        _exit_with_error(" ".join([format_exit_call(error), *getattr(error, "__notes__", ())]), 1)
    sys.exit(exit_code or 0)


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    print("Error:", *message.split(), file=sys.stderr)
    sys.exit(exit_code)
