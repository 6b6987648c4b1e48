//! The `shardkeep` command.
