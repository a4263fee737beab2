"""Pushing a run's model to the Hugging Face Hub, with its model card."""
