"""Saving: the snapshot of a tree, and the job that writes and commits it."""
