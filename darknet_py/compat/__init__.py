"""Replacements for the interfaces of OpenCV 4 and of Darknet's Python wrappers."""
