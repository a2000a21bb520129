"""Recognising the names that people give to splits."""

import re
from collections.abc import Sequence

TRAIN, VALID, TEST, UNLABELLED = "training", "validation", "test", "unlabelled"

_ROLE_WORDS = {
    TRAIN: "train|training|trn",
    VALID: "val|valid|validate|validating|validation|dev|eval|evaluation",
    TEST: "test|testing|tst|holdout",
    UNLABELLED: "pred|predict|predictions?|inference|(?:test)?unlabell?ed(?:test)?",
}
_FILLER = "(?:sets?|data|datasets?|images?|imgs?|photos|pictures|files|split|single|labell?ed|v)*"


def roles(names: Sequence[str]) -> list[str | None]:
    """Return the split that each of some sibling folders is named for, or None."""
    found = [_role("".join(words_of(name))) for name in names]
    # "seg_train" and "seg_test" are splits, and "freight train" and "blood test" are not.
    by_affix: dict[tuple[str, ...], dict[int, str]] = {}
    for i, words in enumerate(map(words_of, names)):
        for at, word in enumerate(words):
            if role := _role(word):
                by_affix.setdefault((*words[:at], "*", *words[at + 1 :]), {})[i] = role
    for members in by_affix.values():
        if TRAIN in members.values() and len(set(members.values())) > 1:
            found = [members.get(i, role) for i, role in enumerate(found)]
    return found


def hints(name: str) -> list[str | None]:
    """Return for each word of a name the split that it may stand for, or None."""
    return [_role(word) or _role(word.removesuffix("s")) for word in words_of(name)]


def words_of(name: str) -> list[str]:
    """Return the words of a name in lower case, without its digits."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower())


def _role(letters: str) -> str | None:
    return next(
        (role for role, words in _ROLE_WORDS.items() if re.fullmatch(f"{_FILLER}(?:{words}){_FILLER}", letters)), None
    )
