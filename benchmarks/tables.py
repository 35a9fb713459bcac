"""Format table cells, and insert tables into Markdown pages."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median

type Table = list[Sequence[str]]  # the header row, then the body rows


def format_median_and_worst(
    values: Iterable[float], format_value: Callable[[float], str], higher_is_better: bool = True
) -> str:
    """Summarize a metric over seeds.

    :param values: The metric of each seed.
    :param format_value: Formats one number.
    :param higher_is_better: If true, the worst value is the minimum; otherwise it is the maximum.
    :return: "median (worst)", or an empty string if `values` is empty.
    """
    ranked_values = sorted(values, reverse=not higher_is_better)
    return f"{format_value(median(ranked_values))} ({format_value(ranked_values[0])})" if ranked_values else ""


def format_median(values: Iterable[float]) -> str:
    """Return the median of `values`, rounded to an integer, with thousands separators."""
    return f"{median(values):,.0f}"


def format_return_and_time(runs: Sequence[Mapping[str, float]], format_return: Callable[[float], str]) -> str:
    """Summarize the training runs of several seeds.

    :param runs: The `mean_return` and the training `seconds` of each seed.
    :param format_return: Formats one return.
    :return: "median return (worst return), median seconds s", or an empty string if `runs` is empty.
    """
    if not runs:
        return ""
    returns = format_median_and_worst((run["mean_return"] for run in runs), format_return)
    return f"{returns}, {format_median(run['seconds'] for run in runs)} s"


def replace_tables(page_text: str, tables: Mapping[str, Table]) -> str:
    """Replace the Markdown table that follows each `<!-- table: NAME -->` marker.

    :param page_text: A Markdown page.
    :param tables: The new tables, by marker name.
    :return: The page with the new tables.
    :raises ValueError: If the page does not have exactly one marker for each table.
    """
    for name, (header, *rows) in tables.items():
        marker = f"<!-- table: {name} -->\n"
        if (marker_count := page_text.count(marker)) != 1:
            raise ValueError(f"The page must contain the line {marker.strip()} once, got {marker_count} times.")
        text_before, text_after = page_text.split(marker)
        table_text = "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
        page_text = text_before + marker + table_text + re.sub(r"\A(\|.*\n)*", "", text_after)
    return page_text
