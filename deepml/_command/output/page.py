"""What the command shows of a report: as text, and as one HTML page that needs no other file."""

import dataclasses
import html
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import resources

from deepml._extras import with_version
from deepml.reports.rendering import formats, report_page
from deepml.reports.rendering.formats import number, span
from deepml.reports.rendering.report_page import Contents
from deepml.reports.report import Report

WORST_CASES = 6


@dataclasses.dataclass(frozen=True)
class Study:
    """A report, with the titles and page sections that depend on the kind of input."""

    report: Report
    contents: Contents
    scope: str  # What was scored, in words.
    settings: Mapping[str, str]
    headline: Mapping[str, str]  # A title for each key.
    sections: Callable[[], Iterable[str]]  # Of the page, as HTML. They may read files again.
    cases: Callable[[], str]  # As CSV.
    asked_for: Sequence[str] = ()  # The keys that follow the headline's.


def settings_of(study: Study) -> dict[str, str]:
    return {**study.settings, "version": with_version("deepml")}


def in_words(settings: Mapping[str, str]) -> str:
    return formats.visible(
        " ".join(f"{_heading(name)}: {said}." for name, said in settings.items())
    )


def to_text(study: Study) -> str:
    headline = [f"{title}: {value}, {interval}" for title, value, interval in _headline(study)]
    grids, note = _tables(study)
    tables = formats.Page(grids, f"{note}\n{in_words(settings_of(study))}")
    return "\n".join([*headline, study.scope, "", formats.to_text(tables)])


def to_html(study: Study, title: str) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    cards = (
        f"<div><span>{name}</span><b>{value}</b><span>{interval}</span></div>"
        for name, value, interval in _headline(study)
    )
    settings = (
        f"<dt>{_heading(name)}</dt><dd>{text(said)}</dd>"
        for name, said in settings_of(study).items()
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{text(title)}</title>
<style>{style}</style>
<h1>{text(title)}</h1>
<p>{text(study.scope)}</p>
<div class="headline">{"".join(cards)}<dl>{"".join(settings)}</dl></div>
<h2>Scores</h2>
<div class="tables">{formats.to_html(_tables(study, study.asked_for))}</div>
{"".join(study.sections())}
</html>
"""


def worst_cases(about: str, figures: Iterable[str]) -> str:
    return f'<h2>Worst cases</h2><p>{about}</p><div class="cases">{"".join(figures)}</div>'


def figure(
    name: str, lines: Iterable[str], views: Mapping[str, str], aspect: float, keys: str = ""
) -> str:
    """Write one case's HTML figure. `lines` say why it is shown, and `views` are its pictures."""
    said = "<br>".join(text(line) for line in lines if line)
    shown = "".join(f"<div>{view}{title}</div>" for title, view in views.items())
    wide = ' class="wide"' if aspect > 1.6 else ""
    return (
        f"<figure{wide}><figcaption><b>{text(name)}</b><br>{said}</figcaption>"
        f'<div class="views">{shown}</div><p>{keys}</p></figure>'
    )


def legend(items: Iterable[tuple[str, str]]) -> str:
    return " ".join(
        f'<span class="key"><i style="background:{colour}"></i>{text(name)}</span>'
        for name, colour in items
    )


def text(name: str) -> str:
    return html.escape(formats.visible(name))


def _heading(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _headline(study: Study) -> Iterator[tuple[str, str, str]]:
    for key, title in study.headline.items():
        score = study.contents["summary"][key]
        ends = span(score["low"], score["high"])
        yield title, number(score["value"]), f"{study.contents['level']:.0%} interval {ends}"


def _tables(study: Study, with_intervals: Sequence[str] = ()) -> formats.Page:
    """Lay out the report with the headline's scores first, and then those that were asked for."""

    def led(values: Contents) -> Contents:
        keys = "class", *study.headline, *study.asked_for, *values
        return {
            key: values[key] for key in keys if key in values and not key.endswith("_one_sided")
        }

    classes, summary = list(map(led, study.contents["classes"])), led(study.contents["summary"])
    return report_page.page(
        study.contents | {"classes": classes, "summary": summary}, with_intervals
    )
