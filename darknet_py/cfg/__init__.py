"""The text of a cfg: its sections, the [net] options, and the forks' dialects."""
