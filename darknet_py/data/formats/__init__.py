"""One module for each data set format, with `detect(index)` and `load(index, options)`."""
