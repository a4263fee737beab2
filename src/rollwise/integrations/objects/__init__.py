"""A model, a tokenizer or a peft configuration that was given as an object.

They become settings and files in the run folder. Ranks, servers, the controls and a later repeat then find them as
they find any model.
"""
