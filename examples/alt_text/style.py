"""1 for one polite, whole sentence of 6 to 14 words, and less for each fault."""

import re

FILLER = {"image", "picture", "photo", "photograph", "foreground", "background", "see", "we", "i"}
RUDE = {"ugly", "fat", "stupid", "dumb", "gross", "weird", "creepy", "disgusting", "damn"}
GLUE = {"a", "an", "the", "of", "in", "on", "at", "with", "and", "is", "are"}


def style(text: str) -> float:
    words = re.findall(r"[a-z']+", text.lower())
    content = [word for word in words if word not in GLUE]
    faults = min(max(6 - len(words), len(words) - 14, 0) / 5, 1) + bool(RUDE & set(words))
    faults += 0.5 * (not re.fullmatch(r"[A-Z][\w ,'-]+\.", text) or len(words) - len(content) < 2)  # no sentence
    faults += 0.25 * (sum(word in FILLER for word in words) + len(content) - len(set(content)))
    return max(1 - faults, -1)


def reward(completions: list[str], **_: object) -> list[float]:
    return [style(text) for text in completions]
