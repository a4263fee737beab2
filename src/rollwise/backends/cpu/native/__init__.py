"""Kernels in C for a CPU, and their calls. They are compiled at the first start, where there is a compiler."""
