"""What the training loop is made of: the checked job, the run's state, and its records."""
