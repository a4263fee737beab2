"""The reward `sql`: a query's result against the gold query's, on a SQLite database."""
