"""Validating options. Each error names the option, the value that it was given, and what to use instead."""

import difflib
import math
import re
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, Literal

Workers = int | Literal["auto"]
_SIZE = re.compile(
    r"\s*(?P<number>\d{1,20}\.?\d*(e\d{1,2})?)\s*((?P<prefix>[kmgt])(?P<binary>i)?)?b?\s*", re.IGNORECASE
)


def whole_number(name: str, value: Any, least: int = 1, also: str = "") -> int:
    """Return `value` as an int of at least `least`. `also` tells in the error what else the option accepts."""
    advice = f"Use a whole number of at least {least}{also}."
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r} is not a whole number. {advice}")
    if int(value) < least:
        raise ValueError(f"{name}={value!r} is too small. {advice}")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    """Return `value` as a finite float above 0."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} is not a number. Use a number above 0.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value!r} is out of range. Use a finite number above 0.")
    return float(value)


def byte_count(name: str, value: Any, also: str = "") -> int:
    """Return a size such as 4e9, "4GB" or "512 MiB" in bytes. `also` tells in the error what else is accepted."""
    advice = f'Use a number of bytes such as 4e9, a size such as "4GB" or "512MiB"{also}.'
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        power = " kmgt".index((match["prefix"] or " ").lower())
        size: float = float(match["number"]) * (1024 if match["binary"] else 1000) ** power
    elif isinstance(value, Real) and not isinstance(value, bool):
        size = float(value)
    else:
        raise (ValueError if isinstance(value, str) else TypeError)(f"{name}={value!r} is not a size. {advice}")
    if not 1 <= size < math.inf:
        raise ValueError(f"{name}={value!r} is {'too small' if size < 1 else 'not a finite size'}. {advice}")
    return round(size)


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. Text is refused, since "False" would count as true."""
    if value not in (True, False):
        raise TypeError(f"{name}={value!r} is not a yes or a no. Use True or False.")
    return bool(value)


def worker_count(name: str, value: Any) -> Workers:
    """Return `value` as a number of workers, or "auto"."""
    return "auto" if value == "auto" else whole_number(name, value, 0, ', or "auto"')


def known_options(caller: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Refuse any name in `given` that is not `known`, suggesting the nearest spelling."""
    known = sorted(known)
    torch_names = {"batch_size": "bs", "val_batch_size": "val_bs"}
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(torch_names.get(name, name), known, n=1, cutoff=0.5)
            advice = f"Did you mean {near[0]!r}?" if near else f"Its options are: {', '.join(known)}."
            raise TypeError(f"{caller} has no option {name!r}. {advice}")
