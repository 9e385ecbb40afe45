"""Anchors for a data set: clustering, cfg edits and the plot."""
