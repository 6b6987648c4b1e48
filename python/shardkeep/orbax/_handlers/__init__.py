"""The handlers that come with v0, and their arguments."""
