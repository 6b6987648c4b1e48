//! Moves a folder in an object store, which cannot rename.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use shardkeep_format::native::ROOT;
use shardkeep_store::Store;

use crate::Result;
use crate::error::During;
use crate::runtime::{map_in_parallel, names};

/// The files in a folder and in those below it, by their path from it.
fn files(store: &dyn Store) -> Result<Vec<String>> {
    let inside = map_in_parallel(&names(store)?, store.tuning().in_flight, |name| {
        let below = files(&*store.child(name))?.into_iter().map(|file| format!("{name}/{file}"));
        match store.open(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(below.collect::<Vec<_>>()),
            found => {
                found.map(|_| below.chain([name.clone()]).collect()).during("open", store, name)
            }
        }
    })?;
    Ok(inside.concat())
}

/// Copies every file before it removes any. The root arrives last, and goes first.
pub fn relocate(from: &dyn Store, to: &dyn Store) -> Result<()> {
    let (root, rest): (Vec<_>, Vec<_>) = files(from)?.into_iter().partition(|name| name == ROOT);
    for names in [&rest, &root] {
        let copy = |name: &String| to.link(name, from, name).during("copy", from, name);
        map_in_parallel(names, to.tuning().in_flight, copy)?;
    }
    let remove = |names: &Vec<_>| from.remove_all(names).during("remove files from", from, "");
    remove(&root).and_then(|()| remove(&rest))?;
    // A server with real folders would go on listing them, so that the path would look taken.
    let folders = rest.iter().flat_map(|name| name.match_indices('/').map(|(at, _)| &name[..at]));
    let mut folders = Vec::from_iter(folders.collect::<BTreeSet<_>>());
    while let Some(depth) = folders.iter().map(|name| name.matches('/').count()).max() {
        let deepest = folders.extract_if(.., |name| name.matches('/').count() == depth);
        let _ = remove(&deepest.map(String::from).collect());
    }
    Ok(())
}
