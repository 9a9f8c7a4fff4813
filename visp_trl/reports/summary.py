"""A report as text, for the terminal, the page and the model card."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from visp_trl.evaluation.statistics import Interval
from visp_trl.reports.report import Group, Report
from visp_trl.reports.verdict import MIN_EXAMPLES, number

_PRINTED_EXAMPLES = 3
_PRINTED_ROWS = 20


class Table(NamedTuple):
    """Figures as text. A cell of `rows` is a figure and its interval, and each row has its label."""

    title: str
    header: list[str]
    rows: list[tuple[str, list[tuple[str, str]]]]

    def cells(self) -> list[list[str]]:
        """The header and the rows, with each interval in brackets after its figure."""
        rows = [[label, *(f"{value} ({span})" if span else value for value, span in row)] for label, row in self.rows]
        return [self.header, *rows]

    def as_text(self) -> str:
        cells = [[" ".join(cell.split()) for cell in row] for row in self.cells()[: _PRINTED_ROWS + 1]]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        more = len(self.rows) - _PRINTED_ROWS
        return "\n".join([self.title, *lines, *([f"The page has {more} more rows."] if more > 0 else [])])


def headline_table(report: Report) -> Table:
    """The rewards that a report opens with, for each system. `report.answers` must be given."""
    terms, keys = report.terms, report.headline
    rows = [
        (report.label(name), [_cell(report.all_values[name].get(key), report.intervals[name].get(key)) for key in keys])
        for name in report.compared
    ]
    decoding = f", with {report.decoding.describe()}" if report.decoding else ""
    title = f"Mean scores and 95% intervals on {_examples(report)}{decoding}:"
    return Table(title, ["", *(terms[key].name for key in keys)], rows)


def column_tables(report: Report) -> Iterator[Table]:
    """A table for each column of `--report_by` and each headline metric, with a row for each of the column's values."""
    names = report.compared
    # The stage before the last, or else another file or a baseline.
    earlier = report.answers.stages[-2:-1] if report.answers else []
    rival = next(iter([*earlier, *(report.floors if report.policy else names[1:])]), None)

    def cells(group: Group, key: str) -> Iterator[tuple[str, str]]:
        yield str(group.posts), ""
        is_large = group.posts >= MIN_EXAMPLES  # a bootstrap of a few examples would pass for certainty
        for name in names:
            bounds = group.intervals[name].get(key) if is_large and name == report.subject else None
            yield _cell(group.systems[name].get(key), bounds)
        if rival:
            lead = group.differences[rival].get(key)
            yield _cell(lead.difference, lead.interval if is_large else None, "+") if lead else _cell(None, None)

    header = ["examples", *map(report.label, names)]
    header += [f"{report.label(report.subject)} minus {report.label(rival)}"] if rival else []
    for column, groups in report.by_column.items():
        for key in report.headline:
            if key in report.intervals[report.subject]:
                rows = [(value, list(cells(group, key))) for value, group in groups.items()]
                yield Table(f"{report.terms[key].name}, by {column}:", [column, *header], rows)


def _cell(value: float | None, bounds: Interval | None, sign: str = "") -> tuple[str, str]:
    if value is None:
        return "-", ""
    bounds = bounds or []
    return number(value, bounds, sign), " to ".join(number(end, bounds) for end in bounds)


def summary(report: Report) -> str:
    """What `visp evaluate` prints: the headline metrics, the metrics that are missing, and the verdict."""
    if report.answers:
        table = headline_table(report).as_text()
    else:
        frame = pd.DataFrame.from_dict(report.all_values, orient="index")
        table = frame[report.headline].to_string(float_format="{:.2f}".format, na_rep="-")
    missing = [f"Missing, {metric}: {fix}" for metric, fix in report.missing.items()]
    return "\n".join([table, *missing, "", _conclusions(report)])


def run_summary(report: Report, reward_model_line: str | None) -> str:
    """What a training run prints last: its scores or a few completions, a line on its reward model, and the verdict."""
    lines = ["", headline_table(report).as_text()] if report.answers else []
    for example in map(merged, report.examples[:_PRINTED_EXAMPLES]):
        width = max(map(len, example))
        lines += ["", *(f"{label:>{width}}: {text}" for label, text in example.items())]
    lines.append("")
    if reward_model_line:
        lines.append(reward_model_line)
    if not (report.reward and report.reward.gain):
        lines += [
            f"Single samples {when}: training reward {values['reward']:.3f} ± {values['reward_standard_error']:.3f}"
            for when, values in report.single_samples.items()
            if "reward" in values
        ]
    return "\n".join([*lines, "", _conclusions(report)]).replace("\n\n\n", "\n\n")


def merged(texts: Mapping[str, str]) -> dict[str, str]:
    """Labelled texts, with the labels of equal ones joined, so that each is shown once."""
    return {"; ".join(label for label in texts if texts[label] == text): text for text in texts.values()}


def _examples(report: Report) -> str:
    return f"{report.posts} {'synthetic ' * report.synthetic}{f'{report.split} ' * (report.split != 'all')}examples"


def _conclusions(report: Report) -> str:
    lines = [f"{table.as_text()}\n" for table in column_tables(report)]
    lines.append(f"The verdict on {report.subject}, from {_examples(report)}, with paired 95% intervals:")
    lines += [f"- {line}" for line in verdict_lines(report)]
    lines += [f"The {name} baseline always gives: {text}" for name, text in report.baseline_texts.items()]
    lines += [f"Warning, {system}: {warning}." for system, warning in shown_warnings(report)]
    return "\n".join(lines + caveats(report))


def verdict_lines(report: Report) -> list[str]:
    """Each finding, followed by its figures."""
    return [f"{finding.claim} {finding.figures}".rstrip() for finding in report.verdict]


def shown_warnings(report: Report) -> list[tuple[str, str]]:
    """The warnings to show, each with its system. A model's variants would only repeat the model's."""
    systems = [report.subject] if report.policy else list(report.warnings)
    return [(system, warning) for system in systems for warning in report.warnings[system]]


def synthetic_warning(report: Report) -> str:
    """A warning that the examples are not real ones, or "" if they are."""
    if report.described:
        return (
            f"{report.described} of the {report.posts} examples are {'synthetic ' * report.synthetic}"
            "descriptions that stand in for images. Their figures say nothing about real photos."
        )
    if report.synthetic:
        return (
            "These examples are synthetic: model-written completions on images drawn by code. The figures say nothing "
            "about real examples."
        )
    return ""


def caveats(report: Report) -> list[str]:
    """What the figures leave out, and what could not be checked. They quote no data, so a card may show them."""
    sentences = [synthetic_warning(report), *_on_coverage(report), *_on_exclusions(report), *report.unchecked]
    titles = {"sft": "SFT", "ppo": report.algorithm or "The RL stage", "reward": "The reward model"}
    sentences += [kept_step(title, report.stages.get(stage, {})) for stage, title in titles.items()]
    return list(filter(None, sentences))


def kept_step(title: str, result: Mapping[str, Any]) -> str:
    """Say how a stage ended, from its result. Empty if it ran once, to its end, and kept its last step."""
    clauses = [f"trained on from step {step}" for step in result.get("trained_on_from", ())]
    if result.get("stopped_early"):
        clauses.append(f"stopped early, at step {result['steps']} of {result['planned_steps']}")
    elif clauses or result.get("kept"):
        clauses.append(f"ended at step {result['steps']}")
    if kept := result.get("kept"):
        clauses.append(f"kept step {kept['step']}, whose {kept['metric']} on validation was {kept['value']:.4g}")
    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    return f"{title} {', '.join(clauses)}." if clauses else ""


def _on_coverage(report: Report) -> Iterator[str]:
    if report.answers:
        for name, reward in report.answers.rewards.items():
            if reward.posts < report.posts:
                yield f"{name} applies to {reward.posts} of the {report.posts} completions, and its mean is of those."
        return
    references, targets = report.posts_with.reference, report.posts_with.target
    if not references:
        yield "The examples have no reference completions, so the metrics that need one, such as BLEU, are left out."
    elif references < report.posts:
        yield f"The metrics that need a reference completion are on the {references} examples that have one."
    if not targets and report.sarcasm:
        yield "The examples have no target, so the baselines and metrics that need one are left out."
    elif 0 < targets < report.posts:
        yield f"Only {targets} of the examples had a target. Its metrics are on those, and its baselines are left out."


def _on_exclusions(report: Report) -> Iterator[str]:
    if withheld := report.withheld:
        completions = (
            f"{withheld.comments} of the model's {withheld.written} completions, and " if report.policy else ""
        )
        yield (
            f"Withheld as toxic: {completions}{withheld.quotes} of the texts that the report would quote. Every figure "
            "is of the unfiltered completions."
        )
    if report.drawn_from:
        yield f"Only {report.posts} of {report.drawn_from} examples are scored, drawn by the seed (--report_posts)."
    if report.left_out.posts:
        yield f"{report.left_out.posts} more examples are left out, since they were learnt ({report.left_out.reasons})."
    if unrated := max(values.get("judge_unparsed", 0) for values in report.all_values.values()):
        yield f"judge leaves out the completions that it gave no rating: up to {unrated:.1%} of a system's."
    if report.left_out_of_dip:
        yield f"dip leaves out the {report.left_out_of_dip} examples that its detector has learnt."
    if leaked := report.subsets.get("reference is in training"):
        yield (
            f"Warning: {leaked.posts} of the {'references' if report.references else 'examples'} are also training "
            "examples, or have the image of one, which inflates the scores. Take them out of one of the splits."
        )
    if report.not_independent:
        names = ", ".join(report.terms[metric].name for metric in report.not_independent)
        yield f"Not compared, since its model is also a reward or the ranker: {names}."
