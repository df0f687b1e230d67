"""Collects the benchmarks' figures, and prints them as Markdown tables after the run."""

from collections import defaultdict

import pytest

from benchmarks.tables import by_rows

TABLES = defaultdict(dict)


@pytest.fixture
def report(benchmark, request):
    """`report(row, cells)` adds to the table of this test function, and to the benchmark's JSON."""

    def add(row, cells):
        benchmark.extra_info.update(cells)
        TABLES[request.function.__name__][row] = cells
        print(row, cells)

    return add


def pytest_terminal_summary(terminalreporter):
    for name, rows in TABLES.items():
        terminalreporter.write_line(f"\n{name}\n\n{by_rows(rows.items())}")
