"""Run a model in C Darknet and in this package, and report the errors. `run.compare` is the entry point.

The child process that loads C's library runs `worker`, `jobs`, `corrected_network` and `libdarknet`, and never torch.
"""
