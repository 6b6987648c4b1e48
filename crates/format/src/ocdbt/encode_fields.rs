//! Writes what manifests and nodes are both made of, and collects nodes in a new data file.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Config, Reference};

/// The body of a manifest or a node.
#[derive(Default)]
pub(super) struct Body(pub Vec<u8>);

impl Body {
    pub fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    pub fn column<T>(&mut self, rows: impl IntoIterator<Item = T>, field: impl Fn(T) -> u64) {
        rows.into_iter().for_each(|row| self.varint(field(row)));
    }

    /// Strings that each start with a part of the one before. `extra` stands between their lengths
    /// and their bytes. Two neighbours whose `extra` differs share at most the smaller of the two.
    pub fn strings(&mut self, strings: &[&[u8]], extra: &[usize]) {
        let shared = |i: usize| {
            let Some(before) = i.checked_sub(1) else { return 0 };
            let common = strings[before].iter().zip(strings[i]).take_while(|(a, b)| a == b).count();
            match extra.get(before..=i) {
                Some(&[a, b]) if a != b => common.min(a).min(b),
                _ => common,
            }
        };
        let shared: Vec<_> = (0..strings.len()).map(shared).collect();
        let own = || strings.iter().zip(&shared).map(|(string, &shared)| &string[shared..]);
        self.column(shared.iter().skip(1), |&shared| shared as u64);
        self.column(own(), |own| own.len() as u64);
        self.column(extra, |&extra| extra as u64);
        own().for_each(|own| self.0.extend(own));
    }

    /// Writes the table of the files that `places` are in, and returns the number of each place's.
    pub fn file_table<'a>(
        &mut self,
        places: impl Iterator<Item = &'a Reference> + Clone,
    ) -> Vec<u64> {
        let name = |place: &'a Reference| (place.file.as_bytes(), place.base);
        let mut numbers: BTreeMap<_, _> = places.clone().map(|place| (name(place), 0)).collect();
        numbers.values_mut().zip(0..).for_each(|(slot, number)| *slot = number);
        let (paths, bases): (Vec<_>, Vec<_>) = numbers.keys().copied().unzip();
        self.varint(paths.len() as u64);
        self.strings(&paths, &bases);
        places.map(|place| numbers[&name(place)]).collect()
    }

    /// The body in its envelope, compressed if the database's nodes are.
    pub fn wrap(self, magic: u32, config: &Config) -> Vec<u8> {
        let compressed = config.zstd_level.and_then(|level| {
            let mut frame = Vec::with_capacity(zstd_safe::compress_bound(self.0.len()));
            zstd_safe::compress(&mut frame, &self.0, level).ok().map(|_| frame)
        });
        let format = [0, u8::from(compressed.is_some())];
        let body = compressed.unwrap_or(self.0);
        let length = (4 + 8 + format.len() + body.len() + 4) as u64;
        let mut bytes = [&magic.to_be_bytes()[..], &length.to_le_bytes(), &format, &body].concat();
        bytes.extend(crc_fast::crc32_iscsi(&bytes).to_le_bytes());
        bytes
    }
}

/// A data file that is put together in memory.
pub struct NewFile {
    /// Relative to the database's folder.
    pub name: Arc<str>,
    pub bytes: Vec<u8>,
}

impl NewFile {
    pub(super) fn add(&mut self, bytes: &[u8]) -> Reference {
        let (offset, length) = (self.bytes.len() as u64, bytes.len() as u64);
        self.bytes.extend(bytes);
        Reference { file: Arc::clone(&self.name), base: 0, offset, length }
    }
}
