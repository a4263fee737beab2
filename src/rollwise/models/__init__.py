"""The model: loading, adapting and saving it, and its head."""
