//! A process's index: where each of its tiles is stored.
//!
//! The root has the hash of the header, and the header that of each page of records. So a reader
//! can trust a few pages without reading the rest.
//!
//! A patched tile has two records in one page: that of its base, and then that of its patch.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::codec::{Codec, OVERHEAD, Sketch};
use crate::error::{Result, damaged, ensure};
use crate::{Hash, limits};

const RECORD: usize = 48;
const PAGE_ENTRY: usize = 32;
const RECORDS_PER_PAGE: usize = 512;

/// What the root says about an index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexRef {
    /// Bytes in the file.
    pub size: u64,
    /// Bytes in its header.
    pub header: u64,
    /// The hash of the header.
    pub hash: Hash,
    /// Bytes in the index and its packs.
    pub stored: u64,
}

impl IndexRef {
    pub fn most_records(&self) -> u64 {
        self.size / RECORD as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TileKey {
    pub array: u32,
    pub tile: u64,
}

/// Where one tile, or one patch, is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub key: TileKey,
    pub pack: u32,
    pub offset: u64,
    pub length: u32,
    /// Zero bytes after the tile, which align the next write.
    pub padding: u16,
    pub codec: Codec,
    /// The hash of the decoded bytes. For a patch, those are its result.
    pub hash: Hash,
    /// The sketch of the same bytes.
    pub sketch: Sketch,
}

impl Record {
    pub fn is_patch(&self) -> bool {
        self.codec == Codec::Patch
    }

    /// Whether `records` are in order, with one whole tile for each key and at most one patch.
    pub fn are_in_order(records: &[Self]) -> bool {
        let follows = |a: &Self, b: &Self| {
            if b.is_patch() { a.key == b.key && !a.is_patch() } else { a.key < b.key }
        };
        records.first().is_none_or(|first| !first.is_patch()) && records.is_sorted_by(follows)
    }
}

#[derive(Debug)]
struct Page {
    first: TileKey,
    range: Range<u64>,
    hash: Hash,
}

/// The header of an index.
#[derive(Debug)]
pub struct Index {
    /// The size of each pack, by number.
    pub packs: Vec<u64>,
    pages: Vec<Page>,
}

/// Takes little-endian fields off the front of bytes whose length was checked.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> [u8; N] {
        let (field, rest) = self.0.split_first_chunk().unwrap_or((&[0; N], &[]));
        self.0 = rest;
        *field
    }

    fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.take())
    }

    fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.take())
    }

    fn hash(&mut self) -> Hash {
        Hash(u128::from_le_bytes(self.take()))
    }

    /// A key, and the four bytes after it, which are zero outside a record.
    fn key(&mut self) -> (TileKey, Sketch) {
        (TileKey { array: self.u32(), tile: self.u32().into() }, Sketch(self.u32()))
    }
}

/// A root with more than [`limits::TILES`] tiles in an array is never written, so their numbers fit.
fn put_key(out: &mut Vec<u8>, key: TileKey, sketch: Sketch) {
    out.extend([key.array, key.tile as u32, sketch.0].into_iter().flat_map(u32::to_le_bytes));
}

/// Cuts sorted records into pages. A page takes one more to keep a patch with its base.
fn paginate(mut records: &[Record]) -> Vec<&[Record]> {
    let mut pages = Vec::new();
    while !records.is_empty() {
        let count = match records.get(RECORDS_PER_PAGE) {
            None => records.len(),
            Some(next) if next.is_patch() => RECORDS_PER_PAGE + 1,
            Some(_) => RECORDS_PER_PAGE,
        };
        pages.extend(records.split_off(..count));
    }
    pages
}

impl Index {
    /// The file that lists `records` in packs of these sizes, and the root's entry for it.
    pub fn encode(packs: &[u64], records: &mut [Record]) -> (Vec<u8>, IndexRef) {
        records.sort_unstable_by_key(|record| (record.key, record.is_patch()));
        let pages = paginate(records);
        let mut file = Vec::new();
        let mut body = Vec::with_capacity(records.len() * RECORD);
        file.extend((packs.len() as u32).to_le_bytes());
        file.extend((pages.len() as u32).to_le_bytes());
        file.extend(packs.iter().flat_map(|size| size.to_le_bytes()));
        for page in pages {
            let start = body.len();
            for record in page {
                put_key(&mut body, record.key, record.sketch);
                body.extend(record.pack.to_le_bytes());
                body.extend(record.offset.to_le_bytes());
                body.extend(record.length.to_le_bytes());
                body.extend(record.padding.to_le_bytes());
                body.extend((record.codec as u16).to_le_bytes());
                body.extend(record.hash.0.to_le_bytes());
            }
            put_key(&mut file, page[0].key, Sketch::default());
            file.extend((page.len() as u32).to_le_bytes());
            file.extend(Hash::of(&body[start..]).0.to_le_bytes());
        }
        let header = file.len() as u64;
        let hash = Hash::of(&file);
        file.append(&mut body);
        let size = file.len() as u64;
        (file, IndexRef { size, header, hash, stored: size + packs.iter().sum::<u64>() })
    }

    pub fn decode(header: &[u8], expected: &IndexRef) -> Result<Self> {
        ensure!(Hash::of(header) == expected.hash, "fails its checksum");
        let mut fields = Fields(header);
        let packs = fields.u32() as usize;
        let pages = fields.u32() as usize;
        ensure!(header.len() == 8 + 8 * packs + PAGE_ENTRY * pages, "has a malformed header");
        let packs: Vec<_> = (0..packs).map(|_| fields.u64()).collect();
        ensure!(packs.iter().all(|&size| size <= limits::FILE_BYTES), "has a malformed header");
        let mut end = header.len() as u64;
        let page = |_| {
            let (first, _) = fields.key();
            let start = end;
            end = end.saturating_add(u64::from(fields.u32()) * RECORD as u64);
            Page { first, range: start..end, hash: fields.hash() }
        };
        let pages: Vec<_> = (0..pages).map(page).collect();
        let ordered = pages.is_sorted_by(|a, b| a.first < b.first);
        ensure!(ordered && end == expected.size, "has a malformed header");
        Ok(Self { packs, pages })
    }

    pub fn page_count(&self) -> usize {
        self.pages.len()
    }

    /// The only page that can list `key`.
    pub fn page_of(&self, key: TileKey) -> Option<usize> {
        self.pages.partition_point(|page| page.first <= key).checked_sub(1)
    }

    /// Where a page lies in the file.
    pub fn page_range(&self, page: usize) -> Range<u64> {
        self.pages[page].range.clone()
    }

    /// The records of a page, by ascending key.
    pub fn decode_page(&self, page: usize, bytes: &[u8]) -> Result<Vec<Record>> {
        ensure!(Hash::of(bytes) == self.pages[page].hash, "fails its checksum");
        let records = bytes.as_chunks::<RECORD>().0.iter().map(|bytes| self.record(Fields(bytes)));
        let records: Vec<_> = records.collect::<Result<_, _>>()?;
        ensure!(Record::are_in_order(&records), "has records out of order");
        Ok(records)
    }

    fn record(&self, mut fields: Fields<'_>) -> Result<Record> {
        let (key, sketch) = fields.key();
        let pack = fields.u32();
        let offset = fields.u64();
        let length = fields.u32();
        let padding = u16::from_le_bytes(fields.take());
        let codec = usize::from(u16::from_le_bytes(fields.take()));
        let &codec = Codec::ALL.get(codec).ok_or_else(|| damaged!("names an unknown codec"))?;
        let end = offset.checked_add(u64::from(length) + u64::from(padding));
        let inside = end.zip(self.packs.get(pack as usize)).is_some_and(|(end, &size)| end <= size);
        ensure!(
            inside && length as usize <= limits::TILE_BYTES + OVERHEAD,
            "points outside its packs"
        );
        Ok(Record { key, pack, offset, length, padding, codec, hash: fields.hash(), sketch })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_record_is_found_by_reading_one_page() {
        let record = |i: u64| Record {
            sketch: Sketch(i as u32),
            key: TileKey { array: (i % 7) as u32, tile: i },
            pack: 1,
            offset: i * 10,
            length: 8,
            padding: 2,
            codec: Codec::ALL[i as usize % 4],
            hash: Hash(u128::from(i) << 70),
        };
        let mut records: Vec<_> = (0..1500).map(record).collect();
        let (file, entry) = Index::encode(&[5, 15_000], &mut records);
        let index = Index::decode(&file[..entry.header as usize], &entry).unwrap();
        assert_eq!(index.page_count(), 3);
        for wanted in (0..1500).step_by(37).map(record) {
            let page = index.page_of(wanted.key).unwrap();
            let Range { start, end } = index.page_range(page);
            let found = index.decode_page(page, &file[start as usize..end as usize]).unwrap();
            assert!(found.contains(&wanted));
        }
    }

    fn pages_of(codecs: impl Iterator<Item = (u64, Codec)>) -> Result<Vec<usize>> {
        let record = |(tile, codec)| {
            let key = TileKey { array: 0, tile };
            let hash = Hash(0);
            let sketch = Sketch(0);
            Record { key, pack: 0, offset: 0, length: 1, padding: 0, codec, hash, sketch }
        };
        let (file, entry) = Index::encode(&[1], &mut Vec::from_iter(codecs.map(record)));
        let index = Index::decode(&file[..entry.header as usize], &entry)?;
        let length = |page| {
            let Range { start, end } = index.page_range(page);
            Ok(index.decode_page(page, &file[start as usize..end as usize])?.len())
        };
        (0..index.page_count()).map(length).collect()
    }

    #[test]
    fn a_patch_shares_a_page_with_its_one_base() {
        let (whole, patch) = (Codec::Raw, Codec::Patch);
        let patched = (1..300).flat_map(|tile| [(tile, patch), (tile, whole)]);
        assert_eq!(pages_of(patched.chain([(0, whole)])).unwrap(), [513, 86]);
        for records in [
            &[(0, patch)][..],
            &[(0, whole), (1, patch)],
            &[(0, whole), (0, whole)],
            &[(0, whole), (0, patch), (0, patch)],
        ] {
            assert!(pages_of(records.iter().copied()).is_err(), "{records:?}");
        }
    }
}
