"""Show a workbook's number or date as a spreadsheet does, by its format code (ECMA-376, 18.8.31)."""

import operator
import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction
from functools import lru_cache
from itertools import zip_longest

from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.datetime import WINDOWS_EPOCH

Tokens = list[str]

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d*\.?\d+)]")
_COMPARISONS = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"=": operator.eq, "<>": operator.ne},
}
_DIGITS = ("0", "#", "?")
_BUILTIN_OVERRIDES = {
    # These two follow the settings of whoever opens the file.
    BUILTIN_FORMATS[14]: "yyyy-mm-dd",
    BUILTIN_FORMATS[22]: "yyyy-mm-dd h:mm",
    # openpyxl's copies of these lack their separators.
    BUILTIN_FORMATS[44]: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_)',
    BUILTIN_FORMATS[47]: "mm:ss.0",
}
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def formatted(value: bool | float | date | time | timedelta, code: str) -> str:
    """The text that a spreadsheet shows for `value` under the format `code`, or the plain value if that hides it."""
    if isinstance(value, bool):
        return str(value).upper()
    sections = _sections(_BUILTIN_OVERRIDES.get(code, code))
    if not isinstance(value, int | float):
        shown = _moment(value, sections[0]) if code != "General" else ""
        return shown.strip() or str(value)
    tokens, sign = _section_for(value, sections)
    with localcontext(prec=400, rounding=ROUND_HALF_UP):  # room for any float's digits
        shown = " ".join(_number(abs(value), tokens).split())
    if not shown:
        return _general(value)
    return sign + shown if re.search("[1-9]", shown) else shown


@lru_cache(maxsize=256)
def _sections(code: str) -> list[Tokens]:
    sections: list[Tokens] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return [tokens for tokens in sections if "@" not in tokens] or [[]]


def _section_for(value: float, sections: list[Tokens]) -> tuple[Tokens, str]:
    """The section that applies, and the minus sign unless that section is for negative numbers."""
    sign = "-" if value < 0 else ""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, tokens)), None) for tokens in sections]
    if any(conditions):
        for tokens, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARISONS[condition[1]](value, float(condition[2])):
                is_for_negatives = condition and condition[1] in ("<", "<=") and float(condition[2]) <= 0
                return tokens, "" if is_for_negatives else sign
        return [], sign
    if value < 0 and len(sections) > 1:
        return sections[1], ""
    return sections[2 if value == 0 and len(sections) > 2 else 0], sign


def _literal(token: str) -> str:
    if currency := re.fullmatch(r"\[\$([^-\]]*).*", token):
        return currency[1]
    return {'"': token[1:-1], "\\": token[1:], "_": " ", "*": "", "[": ""}.get(token[0], token)


def _general(value: float) -> str:
    if value == int(value):
        return str(int(value))
    rounded = float(f"{value:.15g}")
    # 0.1 + 0.2 is shown as 0.3, while a long fraction that a program wrote keeps every digit.
    return format(Decimal(repr(rounded if rounded == float(f"{value:.12g}") else value)), "f")


def _number(value: float, tokens: Tokens) -> str:
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(_general(value) if token.lower() == "general" else _literal(token) for token in tokens)
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}") * 100 ** tokens.count("%")
    if "/" in tokens[places[0] :] and "?" in tokens:
        return _fraction(number, tokens)
    if exponent_at := next((index for index, token in enumerate(tokens) if token.lower() in ("e+", "e-")), None):
        return _scientific(number, tokens[:exponent_at], tokens[exponent_at], tokens[exponent_at + 1 :])
    return _decimal(number, tokens)


def _decimal(number: Decimal, tokens: Tokens) -> str:
    kept, is_grouped = list[str](), False
    for index, token in enumerate(tokens):
        if token != "," or not (kept and kept[-1] in (*_DIGITS, ".")):
            kept.append(token)
        elif tokens[index + 1 : index + 2] and tokens[index + 1] in _DIGITS:
            is_grouped = True
        else:  # a comma after the digits counts in thousands
            number /= 1000
    point = kept.index(".") if "." in kept else len(kept)
    before, after = kept[:point], kept[point + 1 :]
    decimals = [token for token in after if token in _DIGITS]
    whole, _, fraction = f"{number:.{len(decimals)}f}".partition(".")
    needed = len("".join(decimals).rstrip("#?"))
    digits = iter(fraction.rstrip("0").ljust(needed, "0"))
    ending = "".join(next(digits, "") if token in _DIGITS else _literal(token) for token in after)
    return _whole(whole, before, is_grouped) + ("." if "." in kept else "") + ending


def _whole(whole: str, tokens: Tokens, is_grouped: bool = False) -> str:
    """Format an integer part: digits fill their places from the right, and the first place takes the rest."""
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    whole = whole.lstrip("0").zfill(len("".join(tokens[index] for index in places).lstrip("#?")))
    digits = [digit + "," * (is_grouped and power > 0 and power % 3 == 0) for power, digit in enumerate(whole[::-1])]
    shown = [*map(_literal, tokens), ""]
    first, *others = places or [len(tokens)]
    for index, digit in zip_longest(reversed(others), digits[: len(others)], fillvalue=""):
        shown[int(index)] = str(digit)
    shown[first] = "".join(reversed(digits[len(others) :]))
    # The commas that a format spells out, as India's do, stand only between digits.
    return re.sub(r"(?<!\d),+(?=\d)", "", "".join(shown))


def _scientific(number: Decimal, mantissa: Tokens, letter: str, exponent: Tokens) -> str:
    before, _, after = "".join(token for token in mantissa if token in (*_DIGITS, ".")).partition(".")
    power = Decimal(f"{number:.{max(len(before), 1) + len(after) - 1}e}").adjusted() if number else 0
    power -= power % max(len(before), 1)
    sign = "-" if power < 0 else letter[1].strip("-")
    return _decimal(number.scaleb(-power), mantissa) + letter[0] + sign + _whole(str(abs(power)), exponent)


def _fraction(number: Decimal, tokens: Tokens) -> str:
    code = "".join(token if len(token) == 1 else " " if token == "\\ " else "\0" for token in tokens)
    found = re.search(r"([0#?,]+ +)?[0#?]+ */ *([1-9]\d*|[0#?]+)", code)
    if not found:
        return ""
    if found[2][0] in _DIGITS:
        top, bottom = Fraction(number).limit_denominator(10 ** len(found[2]) - 1).as_integer_ratio()
    else:
        top, bottom = int((number * int(found[2])).to_integral()), int(found[2])
    whole, top = divmod(top, bottom) if found[1] else (0, top)
    shown = f"{whole or ''} {top}/{bottom}".strip() if top else str(whole)
    return "".join([*map(_literal, tokens[: found.start()]), shown, *map(_literal, tokens[found.end() :])])


def _moment(value: date | time | timedelta, tokens: Tokens) -> str:
    if isinstance(value, timedelta):
        moment = WINDOWS_EPOCH + abs(value)
    elif isinstance(value, time):
        moment = datetime.combine(WINDOWS_EPOCH, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    codes = [token.lower() for token in tokens]
    step = 10 ** max(6 - codes.count("0"), 0)
    with suppress(OverflowError):  # the last moment of the year 9999 stands for "no end"
        moment += timedelta(microseconds=(moment.microsecond + step // 2) // step * step - moment.microsecond)
    decimals = iter(f"{moment.microsecond:06d}")
    hour = (moment.hour - 1) % 12 + 1 if {"am/pm", "a/p"} & set(codes) else moment.hour
    month, day = _MONTHS.split()[moment.month - 1], _DAYS.split()[moment.weekday()]
    names = {"mmm": month[:3], "mmmm": month, "mmmmm": month[0], "ddd": day[:3], "dddd": day}
    names |= {"y": f"{moment:%y}", "yy": f"{moment:%y}", "yyy": str(moment.year), "yyyy": str(moment.year)}
    names |= {"am/pm": ("AM", "PM")[moment.hour >= 12], "a/p": "AP"[moment.hour >= 12]}
    shown = ["-"] if isinstance(value, timedelta) and value < timedelta() else []
    for index, code in enumerate(codes):
        if code in names:
            shown.append(names[code])
        elif re.fullmatch(r"\[(h+|m+|s+)]", code):
            shown.append(str((moment - WINDOWS_EPOCH) // timedelta(seconds=_SECONDS[code[1]])).zfill(len(code) - 2))
        elif code[0] in "mdhs":
            middle = moment.minute if _is_minute(codes, index) else moment.month
            shown.append(str({"m": middle, "d": moment.day, "h": hour, "s": moment.second}[code[0]]).zfill(len(code)))
        else:
            shown.append(next(decimals, "0") if code == "0" else _literal(tokens[index]))
    return "".join(shown)


def _is_minute(codes: Tokens, index: int) -> bool:
    """Whether this `m` means minutes, as it does after hours or before seconds. Elsewhere it is a month."""
    before, after = (
        [code.strip("[]")[0] for code in part if re.fullmatch(r"\[?(y+|m+|d+|h+|s+)]?", code)]
        for part in (codes[:index], codes[index + 1 :])
    )
    return before[-1:] == ["h"] or after[:1] == ["s"]
