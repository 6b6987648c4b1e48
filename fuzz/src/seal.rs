//! Recomputes checksums, so that a mutation gets past them to the code behind.

use shardkeep::engine::format::Hash;
use shardkeep::engine::format::native::IndexRef;
use shardkeep::engine::format::ocdbt::{MANIFEST_MAGIC, NODE_MAGIC};

pub fn root(body: &[u8]) -> Vec<u8> {
    [format!("shardkeep {}\n", Hash::of(body)).as_bytes(), body].concat()
}

pub fn patch(changes: &[u8]) -> Vec<u8> {
    [changes, &Hash::of(changes).0.to_le_bytes()].concat()
}

fn number(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// Hashes the pages of an index, and returns what the root should say of it.
pub fn index(file: &mut [u8]) -> Option<IndexRef> {
    let first = 8 + 8 * number(file, 0)?;
    let (size, end) = (file.len() as u64, first + 32 * number(file, 4)?);
    let (header, mut pages) = file.split_at_mut_checked(end)?;
    for entry in header[first..].chunks_mut(32) {
        let page;
        (page, pages) = pages.split_at_mut((48 * number(entry, 12)?).min(pages.len()));
        entry[16..].copy_from_slice(&Hash::of(page).0.to_le_bytes());
    }
    Some(IndexRef { size, header: end as u64, hash: Hash::of(header), stored: size })
}

/// An OCDBT manifest or node around `body`, whose first two bytes say how it is compressed.
pub fn envelope(magic: u32, body: &[u8]) -> Vec<u8> {
    let length = (body.len() as u64 + 16).to_le_bytes();
    let mut bytes = [&magic.to_be_bytes()[..], &length, body, &[0; 4]].concat();
    crc32c(&mut bytes);
    bytes
}

/// Where the manifests and nodes in a file are.
pub fn envelopes(file: &[u8]) -> Vec<std::ops::Range<usize>> {
    let magics = [MANIFEST_MAGIC, NODE_MAGIC].map(u32::to_be_bytes);
    let starts = (0..file.len()).filter(|&at| magics.iter().any(|m| file[at..].starts_with(m)));
    let ranges = starts.filter_map(|at| Some(at..at + number(file, at + 4)?));
    ranges.filter(|range| range.len() >= 16 && range.end <= file.len()).collect()
}

/// Makes the last four bytes the checksum of the others.
pub fn crc32c(bytes: &mut [u8]) {
    if let Some((covered, sum)) = bytes.split_last_chunk_mut() {
        *sum = crc_fast::crc32_iscsi(covered).to_le_bytes();
    }
}
