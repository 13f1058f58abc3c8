"""`deepml compare` and `deepml table`: saved reports, tested against each other."""

from pathlib import Path
from typing import Any

from deepml._command.console import without_collecting


def add_compare(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="test whether one model beats another",
        description="Test whether B beats A on the same cases.",
    )
    parser.set_defaults(run=_compare)
    parser.add_argument(
        "a", metavar="A", help="a folder of `score --out`, or a saved report; s0+s1 are seeds"
    )
    parser.add_argument("b", metavar="B", help="another one")
    parser.add_argument("--key", help="the score (default: that of the headline)")
    parser.add_argument(
        "--method", choices=["auto", "delong"], default="auto", help="delong is a test of auroc"
    )


def _compare(a: str, b: str, key: str | None, method: Any) -> int:
    with without_collecting():
        from deepml._command import saved
        from deepml.reports import compare

    first, second = saved.models(a, b)
    before, after = ([run.report for run in runs] for runs in (first, second))
    key = key or ("auroc" if method == "delong" else saved.usual_key(first + second))
    saved.check_units(first + second, [key])
    print(compare(before, after, key, method=method), flush=True)
    return 0


def add_table(commands: Any) -> None:
    parser = commands.add_parser(
        "table",
        help="put several models into a table for a paper",
        description="A row for each model, with intervals, the best marked, and paired tests.",
    )
    parser.set_defaults(run=_table)
    flag = parser.add_argument
    flag(
        "models",
        metavar="NAME=REPORT",
        nargs="+",
        help="a folder of `score --out`, or a saved report; s0+s1+s2 are seeds of one model",
    )
    flag("--keys", metavar="LIST", help="the scores (default: that of the headline)")
    flag("--by-class", action="store_true", help="a column for each class of one key")
    flag("--baseline", metavar="NAME", help="the model that the others are tested against")
    flag(
        "--cell",
        choices=["interval", "sd", "median"],
        default="interval",
        help="sd and median are for means over cases",
    )
    flag("--percent", action="store_true", help="show shares as percentages")
    flag(
        "--method",
        choices=["auto", "bca", "conservative", "delong"],
        default="auto",
        help="of the intervals; delong is for auroc, and sets the tests too",
    )
    flag("--subgroups", metavar="CSV", type=Path, help="its first column has the cases' ids")
    flag("--by", metavar="COL", help="its column for whose values each model gets a row")
    flag(
        "--format",
        choices=["text", "markdown", "latex", "csv", "html", "json", "methods"],
        default="text",
        help="methods is the paragraph for a paper",
    )


def _table(
    models: list[str],
    keys: str | None,
    baseline: str | None,
    subgroups: Path | None,
    by: str | None,
    format: str,
    **style: Any,
) -> int:
    if (subgroups is None) != (by is None):
        raise ValueError("--subgroups and --by go together: a CSV, and the name of its column.")
    with without_collecting():
        from deepml._command import saved
        from deepml._command.output import blocks
        from deepml.reports import table
        from deepml.reports.rendering.table_page import Style

    places = {}
    for model in models:
        name, _, place = (model, "", model) if Path(model).exists() else model.partition("=")
        if name in places:
            raise ValueError(f"Two models are named {name!r}. Give each a name of its own.")
        places[name] = place or name
    runs = dict(zip(places, saved.models(*places.values()), strict=True))
    every = [run for seeds in runs.values() for run in seeds]
    chosen = [key.strip() for key in (keys or saved.usual_key(every)).split(",") if key.strip()]
    saved.check_units(every, chosen)
    reports = {name: [run.report for run in seeds] for name, seeds in runs.items()}
    tables = {"": table(reports, chosen, baseline=baseline, **style)}
    if subgroups and by:  # The table of all cases has checked the options.
        tables = {
            value: table(part, chosen, baseline=baseline if baseline in part else None, **style)
            for value, part in saved.by_subgroup(reports, subgroups, by).items()
        }
    settings = saved.shared_settings(every)
    if format == "methods":
        print(
            blocks.methods(tables, by, ["predictions" in run.settings for run in every]), flush=True
        )
        return 0
    shown = Style(style["percent"], None, style["cell"])
    print(blocks.written(tables, by, format, shown, settings).rstrip("\n"), flush=True)
    return 0
