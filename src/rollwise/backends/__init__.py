"""The ways to run a model. `base.py` says what a backend is, `choice.py` picks one, and `check.py` tests it.

    flat.py   the stock model on plain sequences: the reference, and the fallback for any model
    stock/    the stock model on trees, through an attention function of ours
    cpu/      the same with kernels for a CPU, and a fused decoder for Llama and Qwen
    cuda/     the same with FlashAttention, Triton's kernels and CUDA graphs

A layer's state along a path is its keys and values, or the state of a convolution or a recurrence. A plan comes with
each batch, and tells attention (`stock/attention.py`) and scans (`stock/scans.py`) whose state a token continues.

Another recurrence needs its function's name in `stock/scans.py`, and its one step in `Recurrence`, in
`cpu/native/scans.c` and in `cuda/kernels/scans.py`. The check then compares it with the stock model like any other.
"""
