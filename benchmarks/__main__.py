"""The command line: `python -m benchmarks SUITE [GROUP...]`."""

from typing import Annotated

import typer

from benchmarks.harness import (
    BenchmarkError,
    delete_results,
    list_suite_names,
    load_suite,
    run_missing_jobs,
    write_page,
)


def main(
    suite_name: Annotated[str, typer.Argument(metavar="SUITE", help=f"One of {', '.join(list_suite_names())}.")],
    group_names: Annotated[
        list[str] | None, typer.Argument(metavar="GROUP", help="The groups of jobs to run. Default: all.")
    ] = None,
    tables_only: Annotated[
        bool, typer.Option("--tables-only", help="Run no jobs; rewrite the tables from the stored results.")
    ] = False,
    remeasure: Annotated[
        bool, typer.Option("--remeasure", help="Delete the stored results of the named groups first.")
    ] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, help="The number of parallel jobs. Default: 2, or 1 for the speed suite.")
    ] = None,
) -> None:
    """Run the jobs of SUITE that have no stored result, then rewrite its tables in docs/benchmarks/."""
    if remeasure and not group_names:
        raise typer.BadParameter("--remeasure requires at least one GROUP.")
    if remeasure and tables_only:
        raise typer.BadParameter("--remeasure cannot be combined with --tables-only.")
    try:
        suite = load_suite(suite_name)
        if remeasure and group_names:
            delete_results(suite, group_names)
        if not tables_only:
            run_missing_jobs(suite, group_names or list(suite.groups), workers or suite.default_worker_count)
        write_page(suite)
    except BenchmarkError as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    typer.run(main)
