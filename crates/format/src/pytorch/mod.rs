//! What `torch.save` writes: a pickle that describes a tree, and the storages of its tensors.
//!
//! Since PyTorch 1.6 they are the members `data.pkl` and `data/KEY` of a zip archive. The older
//! layout is five pickles, and then each storage after the count of its elements.

mod leaf;
mod numpy;
mod objects;
mod pickle;
mod storage;
mod tensor;
mod tree;

use std::collections::HashMap;
use std::io::BufReader;

pub use leaf::{Leaf, Place};
use objects::Pickle;
pub use storage::Storage;
use storage::{ByteOrder, Header, Reference, Storages};

use crate::error::{Result, damaged, ensure, unsupported};
use crate::numpy::{ReaderAt, Span};
use crate::zarr::Compression;
use crate::zip::{Archive, Member};
use crate::{FormatError, Tree, Value, limits, printable};

/// The first two pickles of the older layout.
const MAGIC: &str = "0x1950a86a20f9469cfc6c";
const VERSION: i64 = 1001;
/// Bytes of the older layout's pickles that are read at a time.
const READ_BYTES: usize = 256 << 10;
const PICKLE: &str = "data.pkl";

#[derive(Debug)]
pub struct Document {
    /// Its arrays are positions in `leaves`.
    pub tree: Tree<usize>,
    pub leaves: Vec<Leaf>,
    pub storages: Vec<Storage>,
}

impl Document {
    /// Decodes a file of `size` bytes. `None` for a zip archive that `torch.save` did not write.
    pub fn decode(file: &dyn ReaderAt, size: u64) -> Result<Option<Self>> {
        let mut start = [0; 2];
        file.read_exact_at(&mut start, 0).map_err(unreadable)?;
        if start == *b"PK" {
            Self::from_archive(&Archive::open(file, size)?)
        } else {
            Self::from_pickles(file, size).map(Some)
        }
    }

    fn new(pickle: &Pickle, storages: Storages) -> Result<Self> {
        let (tree, leaves) = tree::build(pickle, &storages)?;
        Ok(Self { tree, leaves, storages: storages.all })
    }

    fn from_archive(archive: &Archive<'_>) -> Result<Option<Self>> {
        let members = archive.members(|member| &member.path)?;
        // All are in one folder, which is named after the file as it was called at first.
        let paths = || members.iter().filter_map(|m| Some((m.path.split_once('/')?, m)));
        let Some(((folder, _), data)) = paths().find(|((_, name), _)| *name == PICKLE) else {
            return Ok(None);
        };
        let inside = || paths().filter(|(path, _)| path.0 == folder).map(|(path, m)| (path.1, m));
        let find = |wanted| inside().find(|(name, _)| *name == wanted).map(|(_, member)| member);
        if find("constants.pkl").is_some() {
            let leaves =
                vec![Leaf::unreadable("a TorchScript module in place of its state_dict()")];
            return Ok(Some(Self { tree: Tree::Array(0), leaves, storages: Vec::new() }));
        }
        let mut storages = Storages::default();
        if let Some(record) = find("byteorder") {
            storages.byte_order = match &read(archive, record)?[..] {
                b"little" => ByteOrder::Little,
                b"big" => ByteOrder::Big,
                _ => return Err(damaged!("has a byte order that is neither little nor big")),
            };
        }
        for (name, member) in inside() {
            let Some(key) = name.strip_prefix("data/") else { continue };
            let header = Header::Zip(member.clone());
            storages.add(key, Storage { length: member.size(), crc32: checksum(member), header });
        }
        let bytes = read(archive, data)?;
        let (pickle, _) = pickle::parse(&mut &bytes[..], bytes.len() as u64)?;
        Self::new(&pickle, storages).map(Some)
    }

    fn from_pickles(file: &dyn ReaderAt, size: u64) -> Result<Self> {
        let mut stream = BufReader::with_capacity(READ_BYTES, Span { file, range: 0..size });
        let mut offset = 0;
        let mut next = || -> Result<Pickle> {
            let (pickle, length) = pickle::parse(&mut stream, size - offset)?;
            offset += length;
            Ok(pickle)
        };
        for expected in [Value::BigInt(MAGIC.into()), Value::Int(VERSION)] {
            let found = next()?;
            let is_expected = found.value(found.root) == Some(&expected);
            ensure!(is_expected, "does not start as the files of torch.save do");
        }
        let (machine, pickle, keys) = (next()?, next()?, next()?);

        let mut storages = Storages::default();
        let little_endian = machine.field(machine.root, "little_endian");
        if little_endian.and_then(|id| machine.value(id)) == Some(&Value::Bool(false)) {
            storages.byte_order = ByteOrder::BigIfUntyped;
        }
        // Only its first mention gives a storage's size, and that may be within any object.
        let mentions = (0..pickle.objects.len()).filter_map(|id| Reference::decode(&pickle, id));
        let mut unplaced: HashMap<_, _> = mentions.rev().map(|first| (first.key, first)).collect();
        let malformed = || damaged!("has a list of storages that does not fit its tensors");
        for &key in keys.items(keys.root).ok_or_else(malformed)? {
            let reference = keys.text(key).and_then(|key| unplaced.remove(key));
            let reference = reference.ok_or_else(malformed)?;
            let count = reference.count as u64;
            let length = count.saturating_mul(reference.item_size() as u64);
            let header = Header::Count { offset, count };
            offset = length.saturating_add(offset + size_of::<u64>() as u64);
            ensure!(offset <= size, "is truncated to {size} of at least {offset} bytes");
            storages.add(reference.key, Storage { length, crc32: None, header });
        }
        Self::new(&pickle, storages)
    }
}

/// Where each of these storages starts in its file. This reads and checks their headers, which lie
/// far apart, so a caller may ask for several groups at once.
pub fn locate(storages: &[Storage], file: &dyn ReaderAt, size: u64) -> Result<Vec<u64>> {
    let mut archive = None;
    let start = |storage: &Storage| match storage.header {
        Header::Zip(ref member) => match &archive {
            Some(archive) => start_of(archive, member),
            None => start_of(archive.insert(Archive::open(file, size)?), member),
        },
        Header::Count { offset, count } => {
            let mut stored = [0; 8];
            file.read_exact_at(&mut stored, offset).map_err(unreadable)?;
            let fits = u64::from_le_bytes(stored) == count;
            ensure!(fits, "has a storage at byte {offset} of another size than its pickle says");
            Ok(offset + stored.len() as u64)
        }
    };
    storages.iter().map(start).collect()
}

fn start_of(archive: &Archive<'_>, member: &Member) -> Result<u64> {
    let name = || printable(&member.path);
    if member.compression != Some(Compression::None) {
        return Err(unsupported!(
            "has the compressed or encrypted member {}, which torch.save never writes. Unzip it, \
             and zip it again with `zip -0`.",
            name()
        ));
    }
    let range = archive.range(member)?;
    ensure!(range.end - range.start == member.size(), "gives two sizes for {}", name());
    Ok(range.start)
}

/// PyTorch can be told to compute none, and then writes zeros.
fn checksum(member: &Member) -> Option<u32> {
    Some(member.crc32).filter(|&crc32| crc32 != 0)
}

/// The checked bytes of a member that holds metadata.
fn read(archive: &Archive<'_>, member: &Member) -> Result<Vec<u8>> {
    let name = printable(&member.path);
    let most = limits::METADATA_BYTES;
    ensure!(member.size() <= most as u64, "has a member {name} of more than {most} bytes");
    let start = start_of(archive, member)?;
    let mut bytes = vec![0; member.size() as usize];
    archive.file().read_exact_at(&mut bytes, start).map_err(unreadable)?;
    let is_intact = checksum(member).is_none_or(|crc32| crc32 == crc32fast::hash(&bytes));
    ensure!(is_intact, "has a member {name} that fails its checksum");
    Ok(bytes)
}

fn unreadable(error: std::io::Error) -> FormatError {
    damaged!("cannot be read: {error}")
}
