"""The client of the tier service, which `shardkeep.tiers` makes public."""
