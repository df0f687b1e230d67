"""The leaderboard's Markdown tables. `columns` maps a heading to values by entrant."""

import math

from benchmarks.entrants import PEERS, RECOMMENDED

# What the paper's argument leads one to expect: the first of each pair is the better.
EXPECTED = [
    ("tracking × tangent", "target × tangent"),
    ("tracking × tangent", "surrogate × tangent"),
    ("tracking × tangent", "tracking × last layer"),
    ("tracking × tangent", "tracking × initial tangent"),
    ("tracking × tangent", "tracking × influence"),
    ("tracking × tangent", "Captum TracInCP"),
    ("tracking × tangent", "influence functions"),
    ("tracking × tangent", "representer points"),
]


def markdown(columns, turned=False):
    rows = dict.fromkeys(row for cells in columns.values() for row in cells)
    rows = sorted(rows, key=lambda row: row.startswith("*"))  # summaries come last
    lines = [["", *columns]]
    lines += [[row, *(cells.get(row, "") for cells in columns.values())] for row in rows]
    head, *body = zip(*lines) if turned else lines
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, ["---"] * len(head), *body))


def by_rows(rows):
    """The table of (row, cells by heading) pairs."""
    columns = {}
    for row, cells in rows:
        for heading, cell in cells.items():
            columns.setdefault(heading, {})[row] = cell
    return markdown(columns)


def _cells(values, digits):
    return {
        row: f"{value.mean:.{digits}f} ± {value.high - value.mean:.{digits}f}"
        for row, value in values.items()
    }


def estimates(columns, digits):
    return markdown({heading: _cells(values, digits) for heading, values in columns.items()})


def datamodeling(reports, ours=RECOMMENDED, peers=PEERS, turned=False):
    """With the share of the gap from the best peer to the ceiling that each of `ours` closes."""

    def column(report):
        lds = {row: value.mean for row, value in report.lds.items()}
        best = max((lds[row] for row in peers if row in lds), default=None)
        shares = {
            f"**{row}: share of the gap**": f"**{(lds[row] - best) / (report.ceiling - best):.0%}**"
            for row in ours
            if row in lds and best is not None and best < report.ceiling
        }
        return _cells(report.lds, 2) | {"*ceiling*": f"*{report.ceiling:.2f}*"} | shares

    return markdown({task: column(report) for task, report in reports.items()}, turned)


def deletion(reports):
    columns = {}
    for task, report in reports.items():
        sides = ("−", report.auc_del_minus), ("+", report.auc_del_plus)
        for sign, values in sides:
            columns[f"{task} AUC-DEL{sign}"] = _cells(values, 1)
    return markdown(columns)


def pairs(reports):
    """Paired differences of AUC-DEL−, which the paper reports."""
    columns = {
        task: {
            " minus ".join(pair): report.compare(*pair)["auc_del_minus"]
            for pair in EXPECTED
            if set(pair) <= set(report.names)
        }
        for task, report in reports.items()
    }
    return estimates(columns, digits=1)


def overlaps(reports):
    def cell(report, row):
        any_two, alike = report.overlap[row].mean, report.same_label[row].mean
        return f"{any_two:.1%}" + ("" if math.isnan(alike) else f" ({alike:.1%})")

    return markdown({t: {row: cell(r, row) for row in r.names} for t, r in reports.items()})


def seconds(columns, turned=False):
    cells = {h: {row: f"{s:.1f}" for row, s in v.items()} for h, v in columns.items()}
    return markdown(cells, turned)
