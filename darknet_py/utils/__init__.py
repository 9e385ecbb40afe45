"""General utilities that are not specific to Darknet: files, limits, threads, signals, tables."""
