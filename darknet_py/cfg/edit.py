"""Edit a cfg, either as text or as parsed sections."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from .sections import Entry, Section

Edits = dict[int, dict[str, object]]  # index in `Graph.sections` -> key -> value, or None to remove the key


def edit_text(text: str, sections: Sequence[Section], edits: Mapping[int, Mapping[str, object]]) -> str:
    """Apply `edits` to the text that `sections` were parsed from, keeping comments and all other lines."""
    lines = [[line] for line in text.split("\n")]
    for index, values in edits.items():
        section = sections[index]
        end = sections[index + 1].line - 1 if index + 1 < len(sections) else len(lines)
        for key, value in values.items():
            new_lines = [] if value is None else [f"{key}={value}"]
            if key not in section.entries:
                lines[section.line - 1] += new_lines
                continue
            # C ignores a duplicate key, but would read it once the first entry is removed.
            for group in lines[section.entries[key].line : end]:
                if group and "".join(group[0].partition("=")[0].split()) == key:
                    group.clear()
            lines[section.entries[key].line - 1] = new_lines
    return "\n".join(line for group in lines for line in group)


def edit_sections(sections: Sequence[Section], edits: Mapping[int, Mapping[str, object]]) -> list[Section]:
    """Return copies of `sections` with `edits` applied. An edited entry has its heading's line number."""
    edited = list(sections)
    for index, values in edits.items():
        section = sections[index]
        entries = {key: entry for key, entry in section.entries.items() if key not in values}
        entries |= {key: Entry(str(value), section.line) for key, value in values.items() if value is not None}
        edited[index] = replace(section, entries=entries)
    return edited


def merge_edits(*all_edits: Edits) -> Edits:
    """Combine edits; for the same key, the last value wins."""
    merged: Edits = {}
    for edits in all_edits:
        for index, values in edits.items():
            merged.setdefault(index, {}).update(values)
    return merged
