"""The verdict: what a report's figures show, in plain words."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from visp_trl.data.task import HIGHER
from visp_trl.evaluation.glossary import task_metrics
from visp_trl.evaluation.statistics import Difference, RewardLead, direction
from visp_trl.reports.report import SHUFFLED, Answers, Finding, Report, RewardLeads, Tone, Topic

# A bootstrap of fewer examples gives intervals that are far too narrow.
MIN_EXAMPLES = 10
WIN, TIE, LOSS = 1, 0, -1

# These are named only where they clearly go against the deciding metrics.
_DISSENTING = (
    *("bleu2", "bleu3", "bleu4", "rouge1", "rouge2", "rougeL", "rougeL_coco"),
    *("meteor", "sent_bert", "target_relevance", "toxicity"),
)
_IN_A_SENTENCE = {"judge": "the judge's score", "incongruity": "closeness to the image"}
_TONES: dict[int, Tone] = {WIN: "good", TIE: "unclear", LOSS: "bad"}
_TRAINING_REWARD = "It is the training reward, so this is no independent evidence of quality."


def verdict(report: Report) -> list[Finding]:
    """The findings that the figures support. The first says what the model was trained for, where that is known."""
    if report.answers:
        findings = [*_on_answers(report, report.answers), *_against_others(report), *_on_image(report, None)]
        return findings + list(_on_evidence(report))
    leads = report.reward if report.posts_with.reference < report.posts else None
    return [
        *_on_purpose(report),
        *_on_rl_stage(report),
        *_against_others(report),
        *(_over_fixed(leads) if leads else ()),
        *_on_image(report, leads.over_shuffled if leads else None),
        *_on_variety(report),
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
    on_goals: set[int]
    """The outcomes on the metrics that the model is meant to raise. They alone set the tone."""

    def finding(self, about: Topic, claim: str) -> Finding:
        wins, loses = WIN in self.on_goals, LOSS in self.on_goals
        tone: Tone = "note" if not self.on_goals else "mixed" if wins and loses else _TONES[wins - loses]
        return Finding(about=about, tone=tone, claim=claim, figures=self.figures)

    def phrase(self, win: str, loss: str, tie: str) -> str:
        verbs = {WIN: win, LOSS: loss, TIE: tie}
        return "; ".join(f"{verbs[outcome]} {_listed(names)}" for outcome in verbs if (names := self.metrics[outcome]))


def _on_answers(report: Report, answers: Answers) -> Iterator[Finding]:
    """The leading reward from the first stage to the last, and then what each stage did."""
    (name, reward), key, stages = next(iter(answers.rewards.items())), answers.metrics[0], answers.stages
    measure = name + (f", which checks the held-out {_listed(reward.checks)}" if reward.checks else "")
    scores = [
        f"{report.label(system)} {number(answers.scores[system][name])}"
        for system in (stages if report.policy else report.systems)
        if name in answers.scores[system]
    ]
    if answers.gains and report.algorithm:
        opening = f"The run was to {'raise' if report.terms[key].better == HIGHER else 'lower'} {measure}"
    else:
        opening = f"The task is measured by {measure}"
    claim = f"{opening}: {', '.join(scores) or 'it applies to no completion'}."
    overall = _compare(report, report.differences[stages[0]]) if answers.gains else None
    finding = (
        overall.finding("purpose", claim) if overall else Finding(about="purpose", tone="note", claim=claim, figures="")
    )
    if overall:
        finding.figures = f"{report.label(report.subject)} minus {stages[0]}: {finding.figures}"
    yield finding
    for before, after in pairwise(stages) if len(stages) > 2 else ():
        if compared := _compare(report, answers.gains[after]):
            effect = compared.phrase("improved", "worsened", "did not clearly change")
            about: Topic = "second stage" if after == report.subject else "system"
            yield compared.finding(about, f"From {before} to {report.label(after)}, training {effect}.")


def _on_purpose(report: Report) -> Iterator[Finding]:
    rewards, gain = " + ".join(report.rewarded_by), report.reward and report.reward.gain
    aside = " Matching the references, as BLEU and CIDEr measure, was no goal." * bool(report.posts_with.reference)
    if gain:
        if (outcome := outcome_of(gain)) is None:
            effect = f"Too few examples were scored to tell whether {report.algorithm} did."
        else:
            change = {WIN: "raised", TIE: "did not clearly change", LOSS: "lowered"}[outcome]
            effect = f"For one unranked sample, {report.algorithm} {change} it."
        claim = f"The run was to raise the reward{f' ({rewards})' * bool(rewards)}. {effect}"
        figures = f"From {_reward_figures(gain, '{theirs} to {ours}')} {_TRAINING_REWARD}{aside}"
        yield Finding(about="reward", tone=_TONES[outcome or TIE], claim=claim, figures=figures)
    elif rewards:
        claim = f"The model is meant to earn a high reward ({rewards})."
        yield Finding(about="purpose", tone="note", claim=claim, figures=aside.strip())
    elif report.stages:
        aim = (
            f"prefer the chosen completions, by {report.algorithm}" if report.algorithm else "write like the references"
        )
        yield Finding(about="purpose", tone="note", claim=f"The run was to teach the model to {aim}.", figures="")


def _against_others(report: Report) -> Iterator[Finding]:
    rivals = {name: f"the {name} baseline ({report.describe_baseline(name)})" for name in report.floors}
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


def _over_fixed(leads: RewardLeads) -> Iterator[Finding]:
    caveat = _TRAINING_REWARD if leads.is_training_reward else "It ranks the completions, so it is not independent."
    if (lead := leads.over_fixed) and (outcome := outcome_of(lead)) is not None:
        relation = {WIN: "more reward than", TIE: "about as much reward as", LOSS: "less reward than"}[outcome]
        figures = f"{_reward_figures(lead, '{ours} against {theirs}')} {'' if leads.gain else caveat}"
        claim = f"Before ranking, its completions earn {relation} one fixed sentence for every example."
        yield Finding(about="reward", tone=_TONES[outcome], claim=claim, figures=figures.rstrip())


def _on_image(report: Report, reward_lead: Difference | None) -> Iterator[Finding]:
    """Whether the model uses the image, judged by what happens when the images are shuffled."""
    if (changed := report.changed_by_shuffling) is None:
        return
    is_ranked = report.decoding is not None and report.decoding.k > 1
    described = report.described
    shown = "description" if described == report.posts else "image or description" if described else "image"
    no_pixels = " This test has no pixels, so it shows nothing about images." * (shown == "description")
    if not changed:
        claim = f"It shows no use of the {shown}: given another, with the same prompt, it writes the same completions."
        figures = "At most their ranking changes." if is_ranked else ""
        yield Finding(about="picture", tone="bad", claim=claim + no_pixels, figures=figures)
        return
    compared = _compare(report, report.differences[SHUFFLED])
    metrics = compared.metrics if compared else defaultdict(list)
    figures = (
        f"With each {shown} swapped for another and prompts kept, {changed:.0%} of the examples get other completions."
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
        claim = f"The {shown} changes its completions, but nothing here shows that it makes them better.{no_pixels}"
        blind = " A reward that does not see the image cannot show it." if reward_lead else ""
        yield Finding(about="picture", tone="unclear", claim=claim, figures=figures + blind)


def _on_variety(report: Report) -> Iterator[Finding]:
    if "distinct_2" not in report.metrics:
        if "distinct_2" in report.references:  # else one word may be all that the task asks for
            claim = "None of its completions has two words, as the references do."
            yield Finding(about="variety", tone="bad", claim=claim, figures="")
        return
    claim = (
        f"Variety: {report.metrics['distinct_2']:.0%} of its word pairs are distinct, and "
        f"{report.metrics['commonest_opening']:.0%} of its completions have the commonest opening."
    )
    others = {f"one sample {when}": values for when, values in report.single_samples.items()}
    if report.posts_with.reference == report.posts:  # variety depends on the number of examples
        others = {"the references": report.references} | others
    figures = "; for ".join(
        f"{name}, {values['distinct_2']:.0%} and {values['commonest_opening']:.0%}"
        for name, values in others.items()
        if "distinct_2" in values
    )
    yield Finding(about="variety", tone="note", claim=claim, figures=figures and f"For {figures}.")


def _on_evidence(report: Report) -> Iterator[Finding]:
    if report.posts < MIN_EXAMPLES:
        claim = f"With fewer than {MIN_EXAMPLES} examples, no difference can be told from chance."
        yield Finding(about="evidence", tone="note", claim=claim, figures="")
    elif not (_is_evidence(report, "judge") or (report.answers and report.answers.columns)):
        claim = "No independent judge has said whether the completions are good."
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
    deciding = outcomes(report.headline if report.answers else ["judge", *of_task, "cider", "bleu1", "incongruity"])
    # A loss is never left unsaid, and nor is a win that a deciding loss would hide.
    dissent = {WIN, LOSS} - set(deciding.values()) if LOSS in deciding.values() else {LOSS}
    dissenting = {metric: outcome for metric, outcome in outcomes(_DISSENTING).items() if outcome in dissent}
    if report.answers:
        compared, goals = deciding, {report.answers.metrics[0], "judge", *of_task}
    else:
        compared = deciding | dissenting
        goals = {"judge", *of_task, "incongruity", "toxicity"} if report.rewarded_by else set(compared)
    names, figures = defaultdict(list), []
    for metric, outcome in compared.items():
        name = terms[metric].name
        names[outcome].append(f"the {name}" if metric in of_task else _IN_A_SENTENCE.get(metric, name))
        note = "" if terms[metric].better == HIGHER else ", where lower is better"
        figures.append(f"{name} {_figure(differences[metric])}{note}")
    on_goals = {compared[metric] for metric in goals & compared.keys()}
    return _Comparison(names, "; ".join(figures) + ".", on_goals) if figures else None


def _figure(difference: Difference) -> str:
    low, high = bounds = difference.interval
    return f"{number(difference.difference, bounds, '+')} ({number(low, bounds)} to {number(high, bounds)})"


def _reward_figures(lead: RewardLead, means: str) -> str:
    """A lead in the rewards' sum, and then in each. `means` words the two means, `{ours}` and `{theirs}`."""

    def worded(part: RewardLead) -> str:
        return f"{means.format(ours=number(part.ours), theirs=number(part.theirs))}: {_figure(part)}"

    parts = "; ".join(f"{name} {worded(part)}" for name, part in lead.parts.items())
    return f"{worded(lead)}." + f" Each reward, before its weight: {parts}." * bool(parts)


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
