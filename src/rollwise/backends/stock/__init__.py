"""The stock model on trees, with plain PyTorch. It serves every device, and the other backends build on it."""
