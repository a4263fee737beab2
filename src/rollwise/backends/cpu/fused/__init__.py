"""The Llama, Qwen2 and Qwen3 decoders on a CPU, in a few large operations, for sampler and learner alike."""
