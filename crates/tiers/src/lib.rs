//! Shardkeep's storage tier service.
