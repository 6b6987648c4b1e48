//! The room that a run's steps take, when hard links let them share files.

use std::collections::HashMap;

use shardkeep::engine::Location;

/// The files of one step, by device and inode, with their sizes.
#[derive(Default)]
pub struct Files {
    linkable: HashMap<(u64, u64), u64>,
    /// In a bucket, each step has its own copy of everything.
    other_bytes: u64,
}

impl Files {
    /// What vanishes meanwhile, or cannot be read, does not count. Nor does what a symbolic link
    /// leads to, which takes room elsewhere.
    pub fn of(step: &Location) -> Self {
        let mut files = Self::default();
        let Some((run, name)) = step.split() else { return files };
        let found = run.folder().and_then(|run| run.walk_only(vec![name]));
        for file in found.unwrap_or_default().files {
            match file.identity {
                Some(identity) => drop(files.linkable.insert(identity, file.size)),
                None => files.other_bytes += file.size,
            }
        }
        files
    }
}

pub struct Usage {
    /// In all steps, with each file counted once.
    pub bytes: u64,
    /// What the steps would take if they shared nothing.
    pub unshared_bytes: u64,
    /// For each step, the bytes that no other has.
    pub own_bytes: Vec<u64>,
}

impl Usage {
    pub fn of(steps: &[&Files]) -> Self {
        let mut users = HashMap::<_, (u64, u64)>::new();
        for (&file, &size) in steps.iter().flat_map(|step| &step.linkable) {
            users.entry(file).or_insert((0, size)).0 += 1;
        }
        let own = |step: &&Files| {
            let alone = step.linkable.iter().filter(|(file, _)| users[*file].0 == 1);
            step.other_bytes + alone.map(|(_, size)| size).sum::<u64>()
        };
        let other: u64 = steps.iter().map(|step| step.other_bytes).sum();
        Self {
            bytes: other + users.values().map(|(_, size)| size).sum::<u64>(),
            unshared_bytes: other + users.values().map(|(count, size)| count * size).sum::<u64>(),
            own_bytes: steps.iter().map(own).collect(),
        }
    }
}
