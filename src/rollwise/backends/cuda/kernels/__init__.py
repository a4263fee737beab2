"""The Triton kernels of a decode step. Only a runner that needs them imports them.

No kernel takes a batch size or a length, so each is compiled once for a model.
"""
