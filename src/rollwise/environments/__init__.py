"""What answers an agent between its turns: a search engine, Python tools, or the user's own function."""
