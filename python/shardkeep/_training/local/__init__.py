"""Steps on each host's own storage, with copies on other hosts."""
