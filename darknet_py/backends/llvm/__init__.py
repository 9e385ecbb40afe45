"""CPU kernels: Python functions that emit LLVM IR specialized for one layer's shapes."""
