//! Opens, verifies and loads a whole folder of any format, which an input holds as an archive.

use std::fs;
use std::path::Path;

use shardkeep::engine::format::native::{FileName, ROOT};
use shardkeep::engine::format::path::is_inside;
use shardkeep::{Checkpoint, Error, LoadOptions, Region};

use super::seal;

/// Stands between files, each of which is its name, a newline and its contents.
const SEPARATOR: &[u8] = b"\n-8<-";
/// Larger arrays are sound, but slow.
const MOST_ELEMENTS: usize = 1 << 20;

pub type Files = Vec<(String, Vec<u8>)>;

pub fn pack(files: &Files) -> Vec<u8> {
    let file = |(name, bytes): &(String, Vec<u8>)| [name.as_bytes(), b"\n", bytes].concat();
    files.iter().map(file).collect::<Vec<_>>().join(SEPARATOR)
}

pub fn unpack(mut input: &[u8]) -> Files {
    let mut files = Files::new();
    while let Some(line) = input.iter().position(|&byte| byte == b'\n') {
        let (name, rest) = (String::from_utf8_lossy(&input[..line]), &input[line + 1..]);
        let end = rest.windows(SEPARATOR.len()).position(|run| run == SEPARATOR);
        files.push((name.into(), rest[..end.unwrap_or(rest.len())].into()));
        input = end.map_or(&[], |end| &rest[end + SEPARATOR.len()..]);
    }
    files
}

/// In an archive the root has no first line.
fn reseal(files: &mut Files) {
    let mut indexes = Vec::new();
    for (name, bytes) in files.iter_mut() {
        if let Some(FileName::Index { process, .. }) = FileName::parse(name) {
            indexes.extend(seal::index(bytes).map(|entry| (process, entry)));
        }
        seal::envelopes(bytes).into_iter().for_each(|range| seal::crc32c(&mut bytes[range]));
    }
    for (_, body) in files.iter_mut().filter(|(name, _)| name == ROOT) {
        if let Ok(mut root) = serde_json::from_slice::<serde_json::Value>(body) {
            for (process, entry) in &indexes {
                if let Some(hash) = root.pointer_mut(&format!("/indexes/{process}/hash")) {
                    *hash = entry.hash.to_string().into();
                }
            }
            *body = root.to_string().into();
        }
        *body = seal::root(body);
    }
}

pub fn run(input: &[u8]) -> bool {
    let (mut files, scratch) = (unpack(input), tempfile::tempdir().unwrap());
    reseal(&mut files);
    let folder = scratch.path().join("checkpoint");
    for (name, bytes) in files.iter().filter(|(name, _)| !name.is_empty() && is_inside(name)) {
        let path = folder.join(name);
        let _ = fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes));
    }
    // NumPy's, Equinox's and PyTorch's files do not stand for their folder.
    let result = read(&if let [(name, _)] = &files[..]
        && is_inside(name)
    {
        folder.join(name)
    } else {
        folder
    });
    if let Err(error) = &result {
        let text = error.to_string();
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
    }
    result.is_ok()
}

fn read(folder: &Path) -> Result<(), Error> {
    let (checkpoint, options) = (Checkpoint::open(folder)?, LoadOptions::default());
    let leaves = checkpoint.leaves();
    let corner = |shape: &[usize]| Region::new(shape.iter().map(|&n| n.saturating_sub(2)..n));
    let corners: Vec<_> = leaves.iter().take(4).map(|leaf| (leaf, corner(&leaf.shape))).collect();
    let parts = checkpoint.read(&corners, &options);
    let sizes = leaves.iter().map(|leaf| leaf.shape.iter().product());
    if sizes.fold(0, usize::saturating_add) > MOST_ELEMENTS {
        return parts.map(drop);
    }
    let (verified, loaded) = (checkpoint.verify(), checkpoint.load(&options));
    if verified.is_ok() {
        // `verify` passes over the leaves that cannot be read.
        for error in [parts.err(), loaded.err()].into_iter().flatten() {
            assert!(error.to_string().ends_with("read the other leaves."), "{error}");
        }
    }
    verified
}
