"""A stored run: its folder, what makes it the run it is, its report and its export."""
