//! Gives a file to a parser that makes many small reads anywhere in it.

use std::cell::RefCell;
use std::io;

use shardkeep_array::Buffer;
use shardkeep_format::FormatError;
use shardkeep_format::numpy::ReaderAt;
use shardkeep_store::Reader;

use crate::Result;
use crate::error::During;
use crate::folder::ReadFolder;

/// Bytes that a read fetches at least. They hold the headers of a member, or of several small arrays.
const READ_AHEAD: u64 = 8 << 10;

/// What a parser makes of a file and its size. A failure of the storage is not taken for damage.
pub(super) fn parse<T>(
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
