"""Rewords the reason why a value was refused, for a person who is no engineer.

Pydantic and JSON Schema speak of inputs, types and regular expressions. A reason that is not known
here was written by the type's own validator, for people, and stays as it is.
"""

import re

NEEDS_VALUE = "Field required"

_NUMBER = "Write a number such as 12.50, with a point for the decimals and no currency or commas"
_WHOLE_NUMBER = "Write a whole number, such as 42"
_MOMENT = "Write a date and time that exist, such as 2026-12-31 17:30"
_ZONE = "Add the time zone, as in 2026-12-31 17:30+01:00"

# The first pattern that matches the beginning of a reason gives its replacement.
_REPLACEMENTS = (
    (r"Input should be a valid datetime", _MOMENT),
    (r"Input should be a valid date\b", "Write a date that exists as year-month-day: 2026-12-31"),
    (r"Datetimes provided to dates", "Write only the date, such as 2026-12-31"),
    (r"Input should be (in a valid time format|a valid time\b)", "Write a time such as 17:30"),
    (
        r"Input should be a valid (timedelta|duration)",
        "Write hours:minutes:seconds, as in 01:30:00",
    ),
    (r"Input should have timezone info", _ZONE),
    (r"Input should not have timezone info", "Leave out the time zone"),
    (r'Input should be a valid integer|.* is not of type "integer"$', _WHOLE_NUMBER),
    (r"Input should be a (valid decimal|valid number|finite number)", _NUMBER),
    (r'Decimal input should be an|.* is not of type "number"$', _NUMBER),
    (r"Input should be a valid UUID", "Write an id such as 123e4567-e89b-42d3-a456-426614174000"),
    (r"Input should be a valid URL", "Write a whole web address, such as https://example.com/page"),
    (r"value is not a valid email", "Write an email address, such as ana@example.com"),
    (r'Input should be a valid (array|list)|.* is not of type "array"$', "Write a list: […, …]"),
    (r'Input should be a valid string|.* is not of type "string"$', 'Write text in "quotes"'),
    (r".* is not valid under any of the schemas", "This is not one of the values that are allowed"),
)
_REWORDINGS = (
    (r"^(Input|Decimal input|String|Value|List|Set|Tuple|Dictionary|Data) should", "This must"),
    (r"^(This must be) greater than or equal to", r"\1 at least"),
    (r"^(This must be) less than or equal to", r"\1 at most"),
    (r"^(This must have .*) after validation", r"\1"),
)
_PATTERN = re.compile(r"String should match pattern '(.*)'", re.DOTALL)
# One piece of a simple regular expression: a class or a character, and how often it repeats.
_PIECE = re.compile(r"(\\d|\[[^]]+]|\\\W|[^\\\[\](){}|.?*+^$])(\+|\{(\d+)(?:,(\d+))?})?")
_CLASSES = {
    r"\d": ("digit", "digits"),
    "[0-9]": ("digit", "digits"),
    "[A-Z]": ("capital letter", "capital letters"),
    "[a-z]": ("small letter", "small letters"),
    "[A-Za-z]": ("letter", "letters"),
    "[a-zA-Z]": ("letter", "letters"),
    "[A-Z0-9]": ("capital letter or digit", "capital letters or digits"),
    "[a-z0-9]": ("small letter or digit", "small letters or digits"),
    "[A-Za-z0-9]": ("letter or digit", "letters or digits"),
    "[a-zA-Z0-9]": ("letter or digit", "letters or digits"),
}


def plainly(reason: str, example: str = "") -> str:
    """Reword a reason. `example` is a value that would fit, if the type gives one."""
    # Each member of a union gives a reason of its own.
    first, *others = dict.fromkeys(_reworded(it, example) for it in reason.split("; or: "))
    return "; or ".join([first, *(it[:1].lower() + it[1:] for it in others)])


def _reworded(reason: str, example: str) -> str:
    if reason == NEEDS_VALUE:
        return "This needs a value"
    if found := _PATTERN.fullmatch(reason):
        wanted = _in_words(found[1]) or (not example and found[1])
        such_as = example and f", such as {example}"
        return f"This must follow the pattern{f': {wanted}' if wanted else ''}{such_as}"
    for pattern, replacement in _REPLACEMENTS:
        if re.match(pattern, reason):
            return replacement
    for pattern, replacement in _REWORDINGS:
        reason = re.sub(pattern, replacement, reason)
    return reason


def _in_words(pattern: str) -> str:
    """Describe a simple regular expression. The result is empty for any other."""
    body, at = pattern.removeprefix("^").removesuffix("$"), 0
    words: list[str] = []
    while at < len(body):
        if (found := _PIECE.match(body, at)) is None:
            return ""
        piece, repeat, least, most = found.groups("")
        at = found.end()
        if piece in _CLASSES:
            count = "one or more" if repeat == "+" else f"{least} to {most}" if most else least
            one, many = _CLASSES[piece]
            words.append(f"a {one}" if count in ("", "1") else f"{count} {many}")
        elif repeat or piece.startswith("["):
            return ""
        elif words and words[-1].endswith("”"):
            words[-1] = f"{words[-1][:-1]}{piece[-1]}”"
        else:
            words.append(f"“{piece[-1]}”")
    return ", then ".join(words)
