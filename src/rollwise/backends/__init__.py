"""The ways to run a model. `base.py` says what a backend is, `choice.py` picks one, and `check.py` tests it.

    flat.py   the stock model on plain sequences: the reference, and the fallback for any model
    stock/    the stock model on trees, through an attention function of ours
    cpu/      the same with kernels for a CPU, and a fused decoder for Llama and Qwen
    cuda/     the same with FlashAttention, Triton's kernels and CUDA graphs

A layer's state along a path is its keys and values. A layer with another state, such as a recurrent one, needs:

1. the shape of that state in `Layers` (`kv_cache.py`), noted in `stock/layers.py`, which refuses such layers today;
2. room in `KVCache` for each entry's last state, from which its children start;
3. a method beside `Plan.attend`: in `stock/packed.py` for the learner, and `stock/paged_attention.py` for the sampler.
   Such a layer never calls the attention function, so its forward pass must be wrapped to reach the plan. `cpu/` and
   `cuda/` have plans of their own, which need the same method before they can serve it.

The check then compares it with the stock model like any other layer.
"""
