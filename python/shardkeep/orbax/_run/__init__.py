"""A run's steps, with their names and policies, and v0's manager of them."""
