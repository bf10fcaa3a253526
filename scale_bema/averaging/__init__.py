"""The averaging methods, their state on one rank, and the kernels that update and read it."""
