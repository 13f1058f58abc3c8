"""`deepml compare`: a paired test of two saved reports."""

from typing import Any

from deepml._command.console import without_collecting


def add(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="test whether one model beats another",
        description="Test whether B beats A on the same cases.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument(
        "a", metavar="A", help="a folder of `score --out`, or a saved report; s0+s1 are seeds"
    )
    parser.add_argument("b", metavar="B", help="another one")
    parser.add_argument("--key", help="the score (default: that of the headline)")
    parser.add_argument(
        "--method", choices=["auto", "delong"], default="auto", help="delong is a test of auroc"
    )


def _run(a: str, b: str, key: str | None, method: Any) -> int:
    with without_collecting():
        from deepml._command import saved
        from deepml.reports import compare

    first, second = saved.models(a, b)
    before, after = ([run.report for run in runs] for runs in (first, second))
    key = key or ("auroc" if method == "delong" else saved.usual_key(first + second))
    saved.check_units(first + second, [key])
    print(compare(before, after, key, method=method), flush=True)
    return 0
