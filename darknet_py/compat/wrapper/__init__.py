"""The Python wrappers of the three forks, past and present. `darknet_py.darknet` gathers their names."""
