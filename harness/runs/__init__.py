"""A run's folder and tables, whether two runs match, and older stored formats."""
