//! NumPy's `.npy` and `.npz` files, and Equinox's, which are `.npy` files back to back.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;

use shardkeep_array::Buffer;
use shardkeep_format::numpy::npz::{Archive, Content, Member};
use shardkeep_format::numpy::{MAGIC, ReaderAt, Sequence, array_at};
use shardkeep_format::{FormatError, Signature, Tree};
use shardkeep_store::Reader;

use super::adapter::{Adapter, Opened};
use super::builder::Builder;
use crate::error::During;
use crate::folder::ReadFolder;
use crate::read::Format;
use crate::{Error, Result};

/// Members of an archive whose headers one thread reads in turn.
const MEMBERS_AT_A_TIME: usize = 32;
/// Bytes that a read fetches at least. They hold the headers of a member, or of several small arrays.
const READ_AHEAD: u64 = 8 << 10;

pub(super) struct NumPy;

impl Adapter for NumPy {
    fn format(&self) -> Format {
        Format::NumPy
    }

    fn open_file(&self, builder: &mut Builder, name: &str, start: &[u8]) -> Result<Opened> {
        match Signature::of(name, start) {
            Some(Signature::Npy) => {
                builder.watch(name);
                let array = parse(&builder.files, name, |file, size| array_at(file, 0, size))?;
                Ok(Some(builder.add_encoded(&name.into(), array)))
            }
            Some(Signature::Npz) => {
                let members = members(builder, name)?;
                open_archive(builder, name, &members).map(Some)
            }
            // Under another name, only what it holds tells it from any other archive.
            Some(Signature::Zip | Signature::PyTorch) if start.starts_with(b"PK") => {
                match members(builder, name) {
                    Ok(all) if !all.is_empty() && all.iter().all(Member::is_array) => {
                        open_archive(builder, name, &all).map(Some)
                    }
                    Ok(_) | Err(Error::Corrupt(_)) => Ok(None),
                    Err(error) => Err(error),
                }
            }
            _ => Ok(None),
        }
    }
}

fn members(builder: &mut Builder, name: &str) -> Result<Vec<Member>> {
    builder.watch(name);
    parse(&builder.files, name, |file, size| Archive::open(file, size)?.members())
}

fn open_archive(builder: &mut Builder, name: &str, members: &[Member]) -> Result<Tree<usize>> {
    let files = &builder.files;
    let groups = Vec::from_iter(members.chunks(MEMBERS_AT_A_TIME));
    let contents = builder.in_parallel(&groups, |group| {
        parse(files, name, |file, size| {
            let archive = Archive::open(file, size)?;
            group.iter().map(|member| archive.content(member)).collect::<Result<Vec<_>, _>>()
        })
    })?;
    let file: Arc<str> = name.into();
    let leaves = contents.into_iter().flatten().map(|content| match content {
        Content::Array(array) => builder.add_encoded(&file, *array),
        Content::Unreadable(info) => builder.add_unreadable(info),
    });
    Ok(Tree::dict(members.iter().map(Member::name).zip(leaves)))
}

pub(super) struct Equinox;

impl Adapter for Equinox {
    fn format(&self) -> Format {
        Format::Equinox
    }

    fn open_file(&self, builder: &mut Builder, name: &str, start: &[u8]) -> Result<Opened> {
        // `numpy.load` would give only the first of several arrays, and we drop none.
        let has_several = |file: &dyn ReaderAt, size| Ok(array_at(file, 0, size)?.range.end < size);
        let is_sequence = Signature::of(name, start) == Some(Signature::Equinox)
            || (start.starts_with(MAGIC) && parse(&builder.files, name, has_several)?);
        if !is_sequence {
            return Ok(None);
        }
        builder.watch(name);
        let Sequence { arrays, metadata } = parse(&builder.files, name, Sequence::decode)?;
        if let Some(metadata) = metadata {
            builder.notes.metadata = metadata;
        }
        let file: Arc<str> = name.into();
        Ok(Some(Tree::list(arrays.into_iter().map(|array| builder.add_encoded(&file, array)))))
    }
}

/// What a parser makes of a file and its size. A failure of the storage is not taken for damage.
fn parse<T>(
    files: &ReadFolder,
    name: &str,
    parser: impl FnOnce(&dyn ReaderAt, u64) -> Result<T, FormatError>,
) -> Result<T> {
    let reader = files.open_needed(name)?;
    let size = reader.size();
    let window =
        Window { reader, scratch: Buffer::default(), start: 0, bytes: Vec::new(), failure: None };
    let file = RandomAccess(RefCell::new(window));
    let parsed = parser(&file, size);
    file.0.into_inner().failure.map_or(Ok(()), Err).during("read", files, name)?;
    parsed.map_err(|error| files.undecodable(name, error))
}

/// A file for parsers that make many small reads.
struct RandomAccess(RefCell<Window>);

/// The bytes that were last fetched of a file.
struct Window {
    reader: Box<dyn Reader>,
    scratch: Buffer,
    start: u64,
    bytes: Vec<u8>,
    failure: Option<io::Error>,
}

impl ReaderAt for RandomAccess {
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        let Window { reader, scratch, start, bytes, failure } = &mut *self.0.borrow_mut();
        if offset >= reader.size() || out.is_empty() {
            return Ok(0);
        }
        if !(*start..*start + bytes.len() as u64).contains(&offset) {
            let end = reader.size().min(offset + READ_AHEAD.max(out.len() as u64));
            match reader.read(offset..end, scratch) {
                Ok(fetched) => (*start, *bytes) = (offset, fetched.into()),
                Err(error) => return Err(failure.insert(error).kind().into()),
            }
        }
        io::Read::read(&mut &bytes[(offset - *start) as usize..], out)
    }
}
