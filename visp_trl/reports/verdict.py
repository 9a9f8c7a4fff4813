"""The verdict: what a report's figures show, in plain words."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from visp_trl.data.task import HIGHER
from visp_trl.evaluation.glossary import task_metrics
from visp_trl.evaluation.statistics import Difference, direction
from visp_trl.reports.report import SHUFFLED, Finding, Report, RewardLeads, Tone, Topic

# A bootstrap of fewer examples gives intervals that are far too narrow.
MIN_EXAMPLES = 10
WIN, TIE, LOSS = 1, 0, -1

# These are named only where they clearly go against the deciding metrics.
_DISSENTING = (
    *("bleu2", "bleu3", "bleu4", "rouge1", "rouge2", "rougeL", "rougeL_coco"),
    *("meteor", "sent_bert", "target_relevance", "toxicity"),
)
_IN_A_SENTENCE = {"judge": "the judge's score", "incongruity": "closeness to the picture"}
_TONES: dict[int, Tone] = {WIN: "good", TIE: "unclear", LOSS: "bad"}
_TRAINING_REWARD = "It is the training reward, so this is no independent evidence of quality."


def verdict(report: Report) -> list[Finding]:
    """The findings that the figures support. The reward counts only where some example has no reference."""
    leads = report.reward if report.posts_with.reference < report.posts else None
    return [
        *_against_others(report),
        *_on_rl_stage(report),
        *(_on_reward(report, leads) if leads else ()),
        *_on_image(report, leads.over_shuffled if leads else None),
        _on_variety(report),
        *_on_evidence(report),
    ]


def outcome_of(difference: Difference, better: int = HIGHER) -> int | None:
    """`WIN`, `TIE` or `LOSS` on a metric whose `better` direction is given, or None on too few examples to tell."""
    return direction(difference.interval) * better if difference.posts >= MIN_EXAMPLES else None


def number(value: float, beside: Sequence[float] = (), sign: str = "") -> str:
    """Format a figure with three decimals, or with two if it or one of those `beside` it is large."""
    return f"{value:{sign}z.{3 if max(map(abs, [value, *beside])) < 2 else 2}f}"


class _Comparison(NamedTuple):
    metrics: dict[int, list[str]]
    """Their names, by outcome."""
    figures: str

    def finding(self, about: Topic, claim: str) -> Finding:
        wins, loses = bool(self.metrics[WIN]), bool(self.metrics[LOSS])
        tone: Tone = "mixed" if wins and loses else _TONES[wins - loses]
        return Finding(about=about, tone=tone, claim=claim, figures=self.figures)

    def phrase(self, win: str, loss: str, tie: str) -> str:
        verbs = {WIN: win, LOSS: loss, TIE: tie}
        return "; ".join(f"{verbs[outcome]} {_listed(names)}" for outcome in verbs if (names := self.metrics[outcome]))


def _against_others(report: Report) -> Iterator[Finding]:
    rivals = {name: f"the {name} floor ({report.describe_baseline(name)})" for name in report.floors}
    if not report.policy:  # beside a model, the other systems are its variants
        rivals |= {name: name for name in report.systems if name != report.subject}
    for name, label in rivals.items():
        differences = dict(report.differences[name])
        if name == "echo":  # nothing is closer to the target than the target
            differences.pop("target_relevance", None)
        if compared := _compare(report, differences):
            claim = f"Against {label}, it {compared.phrase('wins on', 'loses on', 'ties on')}."
            yield compared.finding("floor" if name in report.floors else "system", claim)


def _on_rl_stage(report: Report) -> Iterator[Finding]:
    if (stage := report.second_stage) and (compared := _compare(report, stage.differences)):
        effect = compared.phrase("improved", "worsened", "did not clearly change")
        yield compared.finding("second stage", f"For one unranked sample, {stage.name} {effect}.")


def _on_reward(report: Report, leads: RewardLeads) -> Iterator[Finding]:
    caveat = _TRAINING_REWARD if leads.is_training_reward else "It ranks the comments, so it is not independent."
    if gain := leads.gain:
        if (outcome := outcome_of(gain)) is None:
            claim = f"Too few posts have a reward to tell whether {report.algorithm} raised it."
        else:
            change = {WIN: "raised", TIE: "did not clearly change", LOSS: "lowered"}[outcome]
            claim = f"{report.algorithm} {change} the reward of one unranked sample."
        figures = f"From {number(gain.theirs)} to {number(gain.ours)}: {_figure(gain)}. {caveat}"
        yield Finding(about="reward", tone=_TONES[outcome or TIE], claim=claim, figures=figures)
    if (lead := leads.over_fixed) and (outcome := outcome_of(lead)) is not None:
        relation = {WIN: "more reward than", TIE: "about as much reward as", LOSS: "less reward than"}[outcome]
        figures = f"{number(lead.ours)} against {number(lead.theirs)}: {_figure(lead)}. {'' if gain else caveat}"
        claim = f"Before ranking, its comments earn {relation} one fixed sentence for every picture."
        yield Finding(about="reward", tone=_TONES[outcome], claim=claim, figures=figures.rstrip())


def _on_image(report: Report, reward_lead: Difference | None) -> Iterator[Finding]:
    """Whether the model uses the image, judged by what happens when the images are shuffled."""
    if (changed := report.changed_by_shuffling) is None:
        return
    is_ranked = report.decoding is not None and report.decoding.k > 1
    described = report.described
    shown = "description" if described == report.posts else "picture or description" if described else "picture"
    no_pixels = " This test has no pixels, so it shows nothing about pictures." * (shown == "description")
    if not changed:
        claim = f"It shows no use of the {shown}: given another, with the same prompt, it writes the same comments."
        figures = "At most their ranking changes." if is_ranked else ""
        yield Finding(about="picture", tone="bad", claim=claim + no_pixels, figures=figures)
        return
    compared = _compare(report, report.differences[SHUFFLED])
    metrics = compared.metrics if compared else defaultdict(list)
    figures = (
        f"With each {shown} swapped for another and prompts kept, the comments of {changed:.0%} of the posts change."
    )
    leads = [compared.figures.removesuffix(".")] if compared else []
    if reward_lead and (outcome := outcome_of(reward_lead)) is not None:
        metrics[outcome].append("the reward")
        leads.append(f"the reward before ranking {_figure(reward_lead)}, which is not independent")
    if leads:
        figures += f" Own {shown} minus another's: {'; '.join(leads)}."
    if metrics[WIN] and not metrics[LOSS]:
        # The best of several is also chosen by a ranker that may see the image.
        uses = "It or its ranker uses" if is_ranked and "the reward" not in metrics[WIN] else "It uses"
        claim = f"{uses} the {shown}: another one costs it on {_listed(metrics[WIN])}.{no_pixels}"
        yield Finding(about="picture", tone="note" if described else "good", claim=claim, figures=figures)
    else:
        claim = f"The {shown} changes its comments, but nothing here shows that it makes them better.{no_pixels}"
        blind = " A reward that does not see the picture cannot show it." if reward_lead else ""
        yield Finding(about="picture", tone="unclear", claim=claim, figures=figures + blind)


def _on_variety(report: Report) -> Finding:
    if "distinct_2" not in report.metrics:
        return Finding(about="variety", tone="bad", claim="None of its comments has two words.", figures="")
    claim = (
        f"Variety: {report.metrics['distinct_2']:.0%} of its word pairs are distinct, and "
        f"{report.metrics['commonest_opening']:.0%} of its comments have the commonest opening."
    )
    others = {f"one sample {when}": values for when, values in report.single_samples.items()}
    if report.posts_with.reference == report.posts:  # variety depends on the number of examples
        others = {"the references": report.references} | others
    figures = "; for ".join(
        f"{name}, {values['distinct_2']:.0%} and {values['commonest_opening']:.0%}"
        for name, values in others.items()
        if "distinct_2" in values
    )
    return Finding(about="variety", tone="note", claim=claim, figures=figures and f"For {figures}.")


def _on_evidence(report: Report) -> Iterator[Finding]:
    if report.posts < MIN_EXAMPLES:
        claim = f"With fewer than {MIN_EXAMPLES} posts, no difference can be told from chance."
        yield Finding(about="evidence", tone="note", claim=claim, figures="")
    elif not _is_evidence(report, "judge"):
        claim = "No independent judge has said whether the comments are good."
        yield Finding(about="evidence", tone="note", claim=claim, figures="Read the gallery, or pass --judge.")


def _is_evidence(report: Report, metric: str) -> bool:
    is_independent = metric in report.metrics and metric not in report.not_independent
    return is_independent and bool(report.terms[metric].better)


def _compare(report: Report, differences: Mapping[str, Difference]) -> _Comparison | None:
    """The wins, ties and losses worth naming, or None if no metric can tell."""
    terms = report.terms

    def outcomes(metrics: Sequence[str]) -> dict[str, int]:
        return {
            metric: outcome
            for metric in metrics
            if metric in differences and _is_evidence(report, metric)
            if (outcome := outcome_of(differences[metric], terms[metric].better)) is not None
        }

    of_task = task_metrics(report.task)
    deciding = outcomes(["judge", *of_task, "cider", "bleu1", "incongruity"])
    # A loss is never left unsaid, and nor is a win that a deciding loss would hide.
    dissent = {WIN, LOSS} - set(deciding.values()) if LOSS in deciding.values() else {LOSS}
    dissenting = {metric: outcome for metric, outcome in outcomes(_DISSENTING).items() if outcome in dissent}
    names, figures = defaultdict(list), []
    for metric, outcome in (deciding | dissenting).items():
        name = terms[metric].name
        names[outcome].append(f"the {name}" if metric in of_task else _IN_A_SENTENCE.get(metric, name))
        note = "" if terms[metric].better == HIGHER else ", where lower is better"
        figures.append(f"{name} {_figure(differences[metric])}{note}")
    return _Comparison(names, "; ".join(figures) + ".") if figures else None


def _figure(difference: Difference) -> str:
    low, high = bounds = difference.interval
    return f"{number(difference.difference, bounds, '+')} ({number(low, bounds)} to {number(high, bounds)})"


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
