"""Which forks of C Darknet can run a cfg. The rules for hank-ai's come from reading its parser."""

import re
from collections.abc import Callable, Sequence

from .resolve import find_fork_computation
from .sections import Section

_PJREDDIE_ONLY_SECTIONS = {"logistic"}
_SECTIONS_REMOVED_BY_HANK_AI = {"reorg", "crop", "local", "detection", "batchnorm", "empty", "silence", "activation"}
_KEYS_UNREAD_BY_HANK_AI = {"max_epochs", "seen", "beta1", "dropblock"}


def find_fork_incompatibilities(sections: Sequence[Section]) -> dict[str, str | None]:
    """Map each C fork to the first feature of the cfg that it rejects or ignores, or to None if it can run it."""
    rules: dict[str, Callable[[Section], str | None]] = {
        "pjreddie": find_fork_computation,
        "AlexeyAB": _find_alexeyab_incompatibility,
        "hank-ai": _find_hank_ai_incompatibility,
    }
    return {
        fork: next((f"{feature}, line {section.line}" for section in sections if (feature := rule(section))), None)
        for fork, rule in rules.items()
    }


def describe_forks(sections: Sequence[Section]) -> str:
    """Return one line that lists the C forks that can run the cfg, then the others with the reason."""
    notes = {}
    if sections[0].get_value("letter_box"):
        letterbox = sections[0].get_bool("letter_box")
        notes = {"hank-ai": " (its predict stretches)"} if letterbox else {"pjreddie": " (it always letterboxes)"}
    reasons = find_fork_incompatibilities(sections)
    compatible = ", ".join(fork + notes.get(fork, "") for fork, reason in reasons.items() if not reason)
    incompatible = (f"not {fork} ({reason})" for fork, reason in reasons.items() if reason)
    return "; ".join([compatible or "none", *incompatible])


def _find_alexeyab_incompatibility(section: Section) -> str | None:
    return f"[{section.name}]" if section.name in _PJREDDIE_ONLY_SECTIONS else None


def _find_hank_ai_incompatibility(section: Section) -> str | None:
    """Return what its strict parser aborts on: a removed section, an unread key or a number with an exponent."""
    if section.name in _PJREDDIE_ONLY_SECTIONS | _SECTIONS_REMOVED_BY_HANK_AI:
        return f"[{section.name}]"
    for key, entry in section.entries.items():
        if key in section.duplicate_keys:
            return f"a second {key}"
        if key in _KEYS_UNREAD_BY_HANK_AI or key not in section.known_keys:
            return key
        if match := re.fullmatch(r"\s*(-?[\d.]+[eE][-+]?\d+)\s*(#.*)?", entry.text):
            return f"{key}={match[1]}"
    return None
