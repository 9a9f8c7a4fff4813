"""What a report's figures show, in plain words."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from visp_trl.evaluation.baselines import FLOORS
from visp_trl.evaluation.statistics import direction
from visp_trl.reports.glossary import HIGHER, glossary, number

SHUFFLED = "shuffled images"
# A bootstrap of fewer posts gives intervals that are far too narrow.
MIN_POSTS = 10

_DECIDING = ("judge", "dip", "cider", "bleu1", "incongruity")
# These are named only where they clearly go against the deciding scores.
_DISSENTING: tuple[str, ...] = (
    "bleu2",
    "bleu3",
    "bleu4",
    "rouge1",
    "rouge2",
    "rougeL",
    "rougeL_coco",
    "meteor",
    "sent_bert",
)
_DISSENTING += ("target_relevance", "toxicity")
_IN_A_SENTENCE = {"judge": "the judge's score", "dip": "the DIP score", "incongruity": "closeness to the picture"}
_TONES = {1: "good", 0: "unclear", -1: "bad"}
_TRAINING_REWARD = "It is the training reward, so this is no independent evidence of quality."

Report = Mapping[str, Any]


class Finding(NamedTuple):
    about: str
    """`floor`, `system`, `second stage`, `reward`, `picture`, `variety` or `evidence`."""
    tone: str
    """`good`, `bad`, `mixed`, `unclear` or `note`."""
    claim: str
    figures: str = ""


class _Comparison(NamedTuple):
    names: dict[int, list[str]]
    """The metrics that are clearly better (1), clearly worse (-1) or neither (0)."""
    figures: str

    @property
    def tone(self) -> str:
        better, worse = bool(self.names[1]), bool(self.names[-1])
        return "mixed" if better and worse else _TONES[better - worse]

    def told(self, better: str, worse: str, neither: str) -> str:
        verbs = {1: better, -1: worse, 0: neither}
        return "; ".join(f"{verb} {_listed(self.names[way])}" for way, verb in verbs.items() if self.names[way])


def verdict(report: Report) -> list[dict[str, str]]:
    """A reward speaks only where some post has no reference, and is then labelled as such."""
    reward = report.get("reward", {}) if report["posts_with"]["reference"] < report["posts"] else {}
    findings = [*_against_others(report), *_second_stage(report), *_by_reward(report, reward)]
    findings += [*_picture(report, reward), _variety(report), *_evidence(report)]
    return [finding._asdict() for finding in findings]


def verdict_lines(report: Report) -> list[str]:
    return [f"{finding['claim']} {finding['figures']}".rstrip() for finding in report.get("verdict", ())]


def way_of(difference: Report, better: int = HIGHER) -> int | None:
    """1 where it is clearly for the better, -1 for the worse, 0 for a tie, and None on too few posts to tell."""
    return direction(difference["interval"]) * better if difference["posts"] >= MIN_POSTS else None


def _against_others(report: Report) -> Iterator[Finding]:
    rivals = {name: f"the {name} floor ({FLOORS[name]})" for name in report["floors"]}
    if "policy" not in report:  # beside a model, the other systems are its own variants
        rivals |= {name: name for name in report["systems"] if name != report["subject"]}
    for name, label in rivals.items():
        differences = dict(report["differences"][name])
        if name == "echo":  # nothing is closer to the target than the target
            differences.pop("target_relevance", None)
        if found := _compare(report, differences):
            claim = f"Against {label}, it {found.told('wins on', 'loses on', 'ties on')}."
            yield Finding("floor" if name in report["floors"] else "system", found.tone, claim, found.figures)


def _second_stage(report: Report) -> Iterator[Finding]:
    if (stage := report.get("second_stage")) and (found := _compare(report, stage["differences"])):
        told = found.told("improved", "worsened", "did not clearly change")
        yield Finding("second stage", found.tone, f"For one unranked sample, {stage['name']} {told}.", found.figures)


def _by_reward(report: Report, reward: Report) -> Iterator[Finding]:
    label = _TRAINING_REWARD if reward.get("is_training_reward") else "It ranks the comments, so it is not independent."
    if gain := reward.get("gain"):
        way = way_of(gain)
        change = {1: "raised", 0: "did not clearly change", -1: "lowered"}[way or 0]
        stage = report["second_stage"]["name"]
        claim = f"{stage} {change} the reward of one unranked sample."
        if way is None:
            claim = f"Too few posts have a reward to tell whether {stage} raised it."
        figures = f"From {number(gain['from'])} to {number(gain['to'])}: {_figure(gain)}. {label}"
        yield Finding("reward", _TONES[way or 0], claim, figures)
    if (lead := reward.get("over_fixed")) and (way := way_of(lead)) is not None:
        relation = {1: "more reward than", 0: "about as much reward as", -1: "less reward than"}[way]
        figures = f"{number(lead['to'])} against {number(lead['from'])}: {_figure(lead)}. {'' if gain else label}"
        claim = f"Before ranking, its comments earn {relation} one fixed sentence for every picture."
        yield Finding("reward", _TONES[way], claim, figures.rstrip())


def _picture(report: Report, reward: Report) -> Iterator[Finding]:
    if (changed := report.get("changed_by_shuffling")) is None:
        return
    described = report.get("described", 0)
    shown = "description" if described == report["posts"] else "picture or description" if described else "picture"
    no_pixels = " This test has no pixels, so it shows nothing about pictures." * (shown == "description")
    if not changed:
        claim = f"It shows no use of the {shown}: given another, with the same prompt, it writes the same comments."
        yield Finding(
            "picture", "bad", claim + no_pixels, "At most their ranking changes." * (report["decoding"]["k"] > 1)
        )
        return
    found = _compare(report, report["differences"][SHUFFLED])
    names = found.names if found else defaultdict(list)
    figures = (
        f"With each {shown} swapped for another and prompts kept, the comments of {changed:.0%} of the posts change."
    )
    leads = [found.figures.removesuffix(".")] if found else []
    if (lead := reward.get("over_shuffled")) and (way := way_of(lead)) is not None:
        names[way].append("the reward")
        leads.append(f"the reward before ranking {_figure(lead)}, which is not independent")
    if leads:
        figures += f" Own {shown} minus another's: {'; '.join(leads)}."
    if names[1] and not names[-1]:
        # The best of several is also chosen by a ranker that may see the picture.
        user = "It uses" if report["decoding"]["k"] == 1 or "the reward" in names[1] else "It or its ranker uses"
        claim = f"{user} the {shown}: another one costs it on {_listed(names[1])}."
        yield Finding("picture", "note" if described else "good", claim + no_pixels, figures)
    else:
        claim = f"The {shown} changes its comments, but nothing here shows that it makes them better.{no_pixels}"
        blind = " A reward that does not see the picture cannot show it." * bool(lead)
        yield Finding("picture", "unclear", claim, figures + blind)


def _variety(report: Report) -> Finding:
    own, references = report["metrics"], report["references"]
    if "distinct_2" not in own:
        return Finding("variety", "bad", "None of its comments has two words.")
    claim = (
        f"Variety: {own['distinct_2']:.0%} of its word pairs are distinct, and {own['commonest_opening']:.0%} of its "
        "comments have the commonest opening."
    )
    others = {f"one sample {name}": figures for name, figures in report.get("single_samples", {}).items()}
    if report["posts_with"]["reference"] == report["posts"]:  # it depends on the number of posts
        others = {"the references": references} | others
    figures = "; for ".join(
        f"{name}, {theirs['distinct_2']:.0%} and {theirs['commonest_opening']:.0%}"
        for name, theirs in others.items()
        if "distinct_2" in theirs
    )
    return Finding("variety", "note", claim, figures and f"For {figures}.")


def _evidence(report: Report) -> Iterator[Finding]:
    if report["posts"] < MIN_POSTS:
        yield Finding("evidence", "note", f"With fewer than {MIN_POSTS} posts, no difference can be told from chance.")
    elif "judge" not in _usable(report, _DECIDING):
        advice = "Read the gallery, or pass --judge."
        yield Finding("evidence", "note", "No independent judge has said whether the comments are good.", advice)


def _usable(report: Report, keys: Sequence[str]) -> list[str]:
    terms = glossary(report["sarcasm"])
    usable = report["metrics"].keys() - report["not_independent"].keys()
    return [key for key in keys if key in usable and terms[key].better]


def _compare(report: Report, differences: Report) -> _Comparison | None:
    terms, figures = glossary(report["sarcasm"]), []
    names: dict[int, list[str]] = defaultdict(list)

    def ways(keys: Sequence[str]) -> dict[str, int]:
        found = {
            key: way_of(differences[key], terms[key].better) for key in _usable(report, keys) if key in differences
        }
        return {key: way for key, way in found.items() if way is not None}

    deciding = ways(_DECIDING)
    # A loss is never left unsaid, and nor is a win that a deciding loss would hide.
    dissent = {1, -1} - set(deciding.values()) if -1 in deciding.values() else {-1}
    for key, way in (deciding | {key: way for key, way in ways(_DISSENTING).items() if way in dissent}).items():
        names[way].append(_IN_A_SENTENCE.get(key, terms[key].name))
        note = "" if terms[key].better == HIGHER else ", where lower is better"
        figures.append(f"{terms[key].name} {_figure(differences[key])}{note}")
    return _Comparison(names, "; ".join(figures) + ".") if figures else None


def _figure(difference: Report) -> str:
    low, high = bounds = difference["interval"]
    return f"{number(difference['difference'], bounds, '+')} ({number(low, bounds)} to {number(high, bounds)})"


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
