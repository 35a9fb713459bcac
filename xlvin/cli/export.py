"""The `xlvin export` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from xlvin.cli.terminal import RunDirectoryArgument, TrustCodeOption, set_single_thread
from xlvin.validation import parse_path


def export(
    run_directory: RunDirectoryArgument,
    out: Annotated[Path, Option(parser=parse_path, metavar="FILE", help="The path of a new .onnx file.")],
    trust_code: TrustCodeOption = False,
) -> None:
    """Export a run's final policy to ONNX."""
    from xlvin.export.onnx_export import export_onnx
    from xlvin.runs.directory import Run

    set_single_thread()
    result = export_onnx(Run.open(run_directory).load_model(trust_code=trust_code), out)
    print(f"Wrote {out}. Its actions match model.predict on {result.agreed} of {result.checked} observations.")
