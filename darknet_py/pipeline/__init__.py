"""Read sources, run detection and save the results. The entry point is `run.detect_sources`."""
