"""Runs the graphs of hooks over the rows of a step, on NumPy, torch or a CPU's kernels."""
