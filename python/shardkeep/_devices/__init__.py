"""Where shards lie on devices, and how they get to and from the host."""
