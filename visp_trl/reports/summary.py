"""A report as text, for the terminal, the page and the model card."""

from collections.abc import Iterator

import pandas as pd

from visp_trl.reports.report import Report

_PRINTED_EXAMPLES = 3


def summary(report: Report) -> str:
    """The table of headline metrics, the metrics that are missing, and the verdict."""
    frame = pd.DataFrame.from_dict(report.all_values, orient="index")
    table = frame[report.headline].to_string(float_format="{:.2f}".format, na_rep="-")
    missing = [f"Missing, {metric}: {fix}" for metric, fix in report.missing.items()]
    return "\n".join([table, *missing, "", _conclusions(report)])


def run_summary(report: Report, reward_model_line: str | None) -> str:
    """What a training run prints last: a few completions, a line on the reward model it trained, and the verdict."""
    lines = []
    for example in report.examples[:_PRINTED_EXAMPLES]:
        width = max(map(len, example))
        lines += ["", *(f"{label:>{width}}: {text}" for label, text in example.items())]
    lines.append("")
    if reward_model_line:
        lines.append(reward_model_line)
    if not any(finding.about == "reward" for finding in report.verdict):
        lines += [
            f"Single samples {when}: training reward {values['reward']:.3f} ± {values['reward_standard_error']:.3f}"
            for when, values in report.single_samples.items()
            if "reward" in values
        ]
    return "\n".join([*lines, "", _conclusions(report)]).replace("\n\n\n", "\n\n")


def _conclusions(report: Report) -> str:
    examples = f"{report.posts} {'synthetic ' * report.synthetic}{report.split} posts"
    lines = [f"The verdict on {report.subject}, from {examples}, with paired 95% intervals:"]
    lines += [f"- {line}" for line in verdict_lines(report)]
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
            f"{report.described} of the {report.posts} posts are {'synthetic ' * report.synthetic}"
            "descriptions that stand in for pictures. Their figures say nothing about real photos."
        )
    if report.synthetic:
        return (
            "These posts are synthetic: model-written comments on pictures drawn by code. The figures say nothing "
            "about real posts."
        )
    return ""


def caveats(report: Report) -> list[str]:
    """What the figures leave out, and what could not be checked. They quote no data, so a card may show them."""
    sentences = [synthetic_warning(report), *_on_coverage(report), *_on_exclusions(report), *report.unchecked]
    return list(filter(None, sentences))


def _on_coverage(report: Report) -> Iterator[str]:
    references, targets = report.posts_with.reference, report.posts_with.target
    if not references:
        yield "The posts have no reference comments, so the metrics that need one, such as BLEU, are left out."
    elif references < report.posts:
        yield f"The metrics that need a reference comment are on the {references} posts that have one."
    if not targets:
        yield "The posts have no target, so the floors and metrics that need one are left out."
    elif targets < report.posts:
        yield f"Only {targets} posts have a target. Its metrics are on those, and its floors are left out."


def _on_exclusions(report: Report) -> Iterator[str]:
    if withheld := report.withheld:
        completions = f"{withheld.comments} of the model's {withheld.written} comments, and " if report.policy else ""
        yield (
            f"Withheld as toxic: {completions}{withheld.quotes} of the texts that the report would quote. Every figure "
            "is of the unfiltered comments."
        )
    if report.drawn_from:
        yield f"Only {report.posts} of {report.drawn_from} posts are scored, drawn by the seed (--report_posts)."
    if report.left_out.posts:
        yield f"{report.left_out.posts} more posts are left out, since they were learnt ({report.left_out.reasons})."
    if unrated := max(values.get("judge_unparsed", 0) for values in report.all_values.values()):
        yield f"judge leaves out the comments that it gave no rating: up to {unrated:.1%} of a system's."
    if report.left_out_of_dip:
        yield f"dip leaves out the {report.left_out_of_dip} posts that its detector has learnt."
    if leaked := report.subsets.get("reference is in training"):
        yield (
            f"Warning: {leaked.posts} of the {'references' if report.references else 'posts'} are also training posts, "
            "or have the picture of one, which inflates the scores."
        )
    if report.not_independent:
        names = ", ".join(report.terms[metric].name for metric in report.not_independent)
        yield f"Not compared, since its model is also a reward or the ranker: {names}."
