"""A comparison as tables: for a paper in LaTeX, for a README in Markdown, and for a spreadsheet."""

import csv
import io
import math
import re
import textwrap
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from visp_trl.evaluation.reward_metrics import REWARD_PREFIX
from visp_trl.evaluation.statistics import Interval, Values
from visp_trl.experiments.comparison import CaseResult, Comparison, by_key
from visp_trl.reports.report import REFERENCES

_UNTRAINED = "for reference"
_LATEX_COLUMNS = 6
_IN_LATEX = {
    **{letter: f"\\{letter}" for letter in "{}$&#_%"},
    **{letter: f"{{{letter}}}" for letter in "[]*"},  # after \\ they are options
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", '"': r'\texttt{"}', "`": r"\textasciigrave{}"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$", "±": r"$\pm$", "≤": r"$\leq$", "≥": r"$\geq$", "−": "$-$"},
    **{
        letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    },
    **{"Δ": r"$\Delta$", "Σ": r"$\Sigma$"},
}
_LIGATURE = re.compile(r"([-',])(?=\1)")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
# A spreadsheet would take these for a formula, a number, a truth value or a date.
_NOT_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\W\d]*\d$", re.IGNORECASE
)


class Cell(NamedTuple):
    """A figure as it is printed."""

    value: str = "–"
    margin: str = ""
    """Half of its interval."""
    arrow: str = ""
    """The direction of a real difference from the first case of its part."""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.value, self.margin and f"± {self.margin}", self.arrow]))


class Line(NamedTuple):
    """One line of a table: a case, a trivial baseline or the references."""

    part: str
    name: str
    seeds: str
    cells: list[Cell]


def mean_lines(comparison: Comparison) -> list[Line]:
    """Each case's means over its seeds, and then the systems that learn nothing."""
    lines = []
    for (part, name), case in by_key(comparison.parts).items():
        cells = [
            _cell(comparison, metric, case.metrics.get(metric), case.intervals.get(metric), _arrow(case, metric))
            for metric in comparison.columns
        ]
        lines.append(Line(part, name, str(len(case.seeds)), cells))
    return lines + [value_line(comparison, _UNTRAINED, *named) for named in _untrained(comparison).items()]


def value_line(comparison: Comparison, part: str, name: str, values: Values) -> Line:
    """A line of figures that have no interval."""
    return Line(part, name, "", [_cell(comparison, metric, values.get(metric)) for metric in comparison.columns])


def difference_lines(comparison: Comparison) -> list[Line]:
    """Each case minus the first of its part."""
    lines = []
    for (part, name), case in by_key(comparison.parts).items():
        if case.against is not None:
            cells = [
                _cell(comparison, metric, found.difference, found.interval, _arrow(case, metric), "+")
                if (found := case.differences.get(metric))
                else Cell()
                for metric in comparison.columns
            ]
            paired = next((len(found.paired_seeds) for found in case.differences.values()), 0)
            lines.append(Line(part, f"{name} − {case.against}", f"{paired} paired" if paired else "unpaired", cells))
    return lines


def notes(comparison: Comparison) -> list[str]:
    """How to read the tables. The first is their caption."""
    cases = by_key(comparison.parts).values()
    examples = f"{comparison.posts} {comparison.split} examples"
    where = f"on {examples}" if comparison.same_examples else f"each on its own share of {examples}"
    found = [
        f"Means over seeds, {where}, ± half of a 95% interval that holds the variation between seeds and between "
        "examples. ↑ and ↓ mark a real difference from the first case of the part: its paired interval excludes 0."
    ]
    if any(len(case.seeds) == 1 for case in cases):
        found.append(
            "With one seed, an interval holds the examples' variation alone, and no difference is called real."
        )
    tested = sum(
        metric in case.differences and min(len(case.seeds), len(part[str(case.against)].seeds)) > 1
        for part in comparison.parts.values()
        for case in part.values()
        for metric in comparison.columns
    )
    if tested > 1:
        found.append(
            f"Each of the {tested} comparisons is made at 5%, with no correction for their number. If no case "
            f"differed, chance alone would mark {tested / 20:g} of them on average."
        )
    if any(metric.startswith(REWARD_PREFIX) for metric in comparison.columns):
        found.append(
            "Each reward scores every case, unweighted. It is no independent evidence for a case that was trained "
            "or ranked with it, unless it checks a held-out answer."
        )
    if dependent := [
        comparison.titles[metric] for metric in comparison.columns if metric in comparison.not_independent
    ]:
        found.append(f"Not independent, as the model is also a reward or a ranker: {', '.join(dependent)}.")
    if comparison.left_out.posts:
        found.append(f"{comparison.left_out.posts} examples are left out ({comparison.left_out.reasons}).")
    return found + comparison.notes


def as_markdown(comparison: Comparison) -> str:
    """The means and the differences, with their notes."""
    paragraphs = [markdown_table(comparison, mean_lines(comparison)), *map(markdown_text, notes(comparison))]
    if differences := difference_lines(comparison):
        paragraphs += ["The differences, with their own intervals:", markdown_table(comparison, differences)]
    return "\n\n".join(paragraphs) + "\n"


def markdown_table(comparison: Comparison, lines: Sequence[Line]) -> str:
    """The `lines` as one table, whose columns are aligned as plain text too."""
    rows = [["Part", "Case", "Seeds", *(comparison.titles[metric] for metric in comparison.columns)]]
    rows += [[line.part, line.name, line.seeds, *map(str, line.cells)] for line in lines]
    rows = [list(map(markdown_text, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def markdown_text(text: str) -> str:
    """Text that stays text in Markdown, on one line."""
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def as_latex(comparison: Comparison) -> str:
    """The means and then the differences, as booktabs tables."""
    text = [r"% Needs \usepackage{booktabs}."]
    text += _latex_tables(comparison, mean_lines(comparison), " ".join(notes(comparison)))
    if differences := difference_lines(comparison):
        text += _latex_tables(comparison, differences, "Differences between cases, ± half of their own 95% intervals.")
    return "\n".join(text) + "\n"


def _latex_tables(comparison: Comparison, lines: Sequence[Line], caption: str) -> Iterator[str]:
    """The columns are spread evenly over as many tables as it takes to fit a page."""
    count = len(comparison.columns)
    width = math.ceil(count / math.ceil(count / _LATEX_COLUMNS))
    for start in range(0, count, width):
        shown = slice(start, start + width)
        titles = [_latex_title(comparison.titles[metric]) for metric in comparison.columns[shown]]
        yield from [
            r"\begin{table*}[tp]",
            r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
            rf"\begin{{tabular}}{{lc{'l' * len(titles)}}}",
            r"\toprule",
            " & ".join(["Case", "Seeds", *titles]) + r" \\",
            *_latex_rows(lines, shown, len(titles) + 2, {_UNTRAINED, *comparison.parts}),
            r"\bottomrule",
            r"\end{tabular}",
            rf"\caption{{{_latex_text('Further metrics, as in the table before.' if start else caption)}}}",
            r"\end{table*}",
        ]


def _latex_rows(lines: Sequence[Line], shown: slice, width: int, parts: Collection[str]) -> Iterator[str]:
    for index, line in enumerate(lines):
        if not index or line.part != lines[index - 1].part:
            yield r"\midrule"
            if len(parts) > 2:
                yield rf"\multicolumn{{{width}}}{{l}}{{\emph{{{_latex_text(line.part)}}}}} \\"
        yield " & ".join([_latex_text(line.name), line.seeds, *map(_latex_cell, line.cells[shown])]) + r" \\"


def _latex_cell(cell: Cell) -> str:
    if cell == Cell():
        return "--"
    margin = cell.margin and rf"_{{\pm {cell.margin}}}"
    return f"${cell.value}{margin}${_latex_text(cell.arrow)}"


def _latex_title(title: str) -> str:
    return r"\shortstack[l]{" + r"\\".join(map(_latex_text, textwrap.wrap(title, 11, break_long_words=False))) + "}"


def _latex_text(text: str) -> str:
    return _LIGATURE.sub(r"\g<0>{}", " ".join(text.split()).translate(str.maketrans(_IN_LATEX)))


def as_csv(comparison: Comparison) -> str:
    """A row for each case with every metric in full, the shown ones first. It opens with the mark that Excel needs."""
    metrics = list(dict.fromkeys([*comparison.columns, *comparison.titles]))
    endings = ("", " low", " high", " difference", " difference low", " difference high", " real")
    rows: list[list[object]] = [
        ["part", "case", "seeds", "against", *(key + end for key in metrics for end in endings)]
    ]
    for (part, name), case in by_key(comparison.parts).items():
        rows.append(
            [part, name, len(case.seeds), case.against, *(cell for key in metrics for cell in _figures(case, key))]
        )
    for name, values in _untrained(comparison).items():
        blanks = [None] * (len(endings) - 1)
        rows.append([_UNTRAINED, name, None, None, *(cell for key in metrics for cell in (values.get(key), *blanks))])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and _NOT_TEXT.match(cell) else cell for cell in row] for row in rows
    )
    return f"\ufeff{text.getvalue()}"


def _figures(case: CaseResult, metric: str) -> list[float | bool | None]:
    found = case.differences.get(metric)
    difference = [found.difference, *found.interval, found.real] if found else [None] * 4
    return [case.metrics.get(metric), *case.intervals.get(metric, [None, None]), *difference]


def _untrained(comparison: Comparison) -> dict[str, Values]:
    baselines = {f"{name} (trivial)": values for name, values in comparison.floors.items()}
    return baselines | ({REFERENCES: comparison.references} if comparison.references else {})


def _arrow(case: CaseResult, metric: str) -> str:
    found = case.differences.get(metric)
    return ("↑" if found.difference > 0 else "↓") if found and found.real else ""


def _cell(
    comparison: Comparison,
    metric: str,
    value: float | None,
    bounds: Interval | None = None,
    arrow: str = "",
    sign: str = "",
) -> Cell:
    """A column has three decimals: two if any of its means is large, and five if all are tiny."""
    if value is None:
        return Cell()
    largest = max(abs(case.metrics.get(metric, 0)) for case in by_key(comparison.parts).values())
    digits = 2 if largest >= 2 else 5 if 1e-5 < largest < 0.005 else 3
    return Cell(f"{value:{sign}z.{digits}f}", f"{(bounds[1] - bounds[0]) / 2:.{digits}f}" if bounds else "", arrow)
