//! Shardkeep's own format as a target: an ordinary save, fed as the source is read.

use std::sync::Arc;

use shardkeep_array::{Dims, View};
use shardkeep_format::native::Layout;
use shardkeep_format::{Container, Tree};

use super::write::{ArraySpec, Feed, Piece, Plan, SaveSession, WriteOptions};
use crate::folder::Folder;
use crate::formats::conversion::Conversion;
use crate::formats::conversion::stream::Part;
use crate::runtime::{Monitor, POLL};
use crate::{Error, Result};

pub(crate) fn write(conversion: &Conversion<'_>, store: Folder) -> Result<u64> {
    let mut specs = Vec::new();
    let mut layouts = Vec::new();
    let mut arrays = Vec::new();
    let numbered = conversion.tree.map(&mut |&array| {
        specs.push(ArraySpec {
            info: conversion.info(array),
            layout: arrays.len(),
            compare: false,
        });
        layouts.push(layout(conversion, array));
        arrays.push(array);
        arrays.len() - 1
    });
    // This one process writes what every process had, so the plan must not take any of it for private.
    let plan = Plan::new(&all_shared(numbered.clone()), &specs, &layouts, 0, 1)?;
    let parts_of = |(spec, &array)| conversion.parts(spec, array, Some(&plan.edges(spec)));
    let mut parts: Vec<_> = arrays.iter().enumerate().flat_map(parts_of).collect();
    parts.sort_by_key(|part| conversion.source.read_order(part.arrays[0].array));
    let (mut session, feed) = SaveSession::new(store, plan, conversion.notes.clone());
    session.store_as(&numbered);
    let writing = WriteOptions {
        compression: conversion.options.compression,
        budget: conversion.memory.quarter,
        base: None,
        base_is_optional: false,
        monitor: &Monitor::default(),
    };
    let (committed, _) = session
        .run(conversion.options.overwrite, &writing, || feed_all(conversion, feed, &parts))?;
    Ok(committed.stored_bytes)
}

/// Keeps the source's shards and sharding, so that equal data has equal tiles, and `show` can print
/// how the array was sharded.
fn layout(conversion: &Conversion<'_>, array: usize) -> Layout {
    let shape = &conversion.source.contents().arrays[array].shape;
    let split = conversion.source.layout(array);
    let mut grid = Dims::new();
    // A source that records no sharding gives its chunks as shards, and those may be tiny.
    if split.sharding.is_some() || !split.holders.is_empty() {
        grid.extend(
            shape.iter().zip(split.shard).map(|(n, shard)| n.div_ceil(shard.max(1)).max(1)),
        );
    }
    grid.truncate(grid.iter().rposition(|&count| count > 1).map_or(0, |last| last + 1));
    Layout { holders: vec![0; grid.iter().product()], grid, sharding: split.sharding }
}

/// The tree with each `PerProcess` node as a list, so that one process can write all of it.
pub(crate) fn all_shared(tree: Tree<usize>) -> Tree<usize> {
    let Tree::Branch(container, children) = tree else { return tree };
    Tree::Branch(
        if container == Container::PerProcess { Container::List } else { container },
        children.into_iter().map(|(key, child)| (key, all_shared(child))).collect(),
    )
}

fn feed_all(conversion: &Conversion<'_>, feed: Feed, parts: &[Part<1>]) -> Result<()> {
    conversion.stream(parts, |batch| {
        let pieces = batch.into_iter().map(|(part, [bytes])| Piece {
            spec: part.leaf,
            view: View::contiguous(part.region.clone(), part.arrays[0].dtype),
            charge: bytes.len(),
            bytes: Arc::new(bytes),
        });
        if !feed.push(pieces)? {
            return Err(Error::Cancelled);
        }
        while !feed.wait_below(0, POLL) {
            conversion.monitor.check()?;
        }
        Ok(())
    })
}
