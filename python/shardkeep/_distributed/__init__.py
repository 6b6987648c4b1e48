"""Rounds of messages and heartbeats between processes, through JAX's coordinator."""
