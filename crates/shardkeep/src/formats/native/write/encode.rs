//! Encodes tiles into the buffers that go to the packs.

use shardkeep_array::{Buffer, DType, PAGE};
use shardkeep_format::Hash;
use shardkeep_format::codec::{Codec, Encoder, OVERHEAD, Sample, Sketch, encode_in_one_pass};
use shardkeep_format::native::{Record, TileKey};

use super::plan::TILE_BYTES;
use crate::{Error, Result};

/// A smaller tile is cheaper to write than to read back.
pub(super) const SMALLEST_PATCHED: usize = 4 << 10;

/// When tiles are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// Never.
    None,
    /// Always and as far as possible, by entropy coding.
    Float,
    /// As far as saves time, which depends on whether the storage or the CPU is behind.
    #[default]
    Auto,
}

/// What the index says about the elements of a tile, however they are stored.
#[derive(Clone, Copy)]
pub(super) struct TileIdentity {
    pub key: TileKey,
    pub hash: Hash,
    pub sketch: Sketch,
}

impl TileIdentity {
    pub fn of(key: TileKey, tile: &[u8], dtype: DType) -> Self {
        Self { key, hash: Hash::of(tile), sketch: sketch(&[tile], tile.len(), dtype) }
    }
}

fn sketch(parts: &[&[u8]], size: usize, dtype: DType) -> Sketch {
    match size {
        ..SMALLEST_PATCHED => Sketch::default(),
        _ => Sketch::of(parts, dtype.component().size()),
    }
}

/// Encoded tiles on their way to one write. Offsets in `records` count from the buffer's start.
pub(super) struct WriteBuffer {
    bytes: Buffer,
    size: usize,
    used: usize,
    pub records: Vec<Record>,
}

impl WriteBuffer {
    /// The least `size` that has room for any tile.
    pub const SMALLEST: usize = TILE_BYTES;

    pub fn new(size: usize) -> Result<Self> {
        let bytes =
            Buffer::paged((size + OVERHEAD).next_multiple_of(PAGE)).map_err(Error::resources)?;
        Ok(Self { bytes, size, used: 0, records: Vec::new() })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn has_room(&self, tile_bytes: usize) -> bool {
        self.used + tile_bytes <= self.size
    }

    /// Room for the next tile, however it is encoded.
    pub fn vacancy(&mut self, tile_bytes: usize) -> &mut [u8] {
        &mut self.bytes[self.used..self.used + tile_bytes + OVERHEAD]
    }

    /// Takes the first `length` bytes of the vacancy as a tile.
    pub fn accept(&mut self, identity: TileIdentity, codec: Codec, length: usize) {
        let TileIdentity { key, hash, sketch } = identity;
        let offset = self.used as u64;
        self.records.push(Record {
            key,
            pack: 0,
            offset,
            length: length as u32,
            padding: 0,
            codec,
            hash,
            sketch,
        });
        self.used += length;
    }

    /// Takes the `size` bytes at the start of the vacancy as a tile, as they are or as their one
    /// element. Returns their hash.
    pub fn accept_in_place(
        &mut self,
        key: TileKey,
        size: usize,
        dtype: DType,
        effort: Effort,
    ) -> Hash {
        let tile = &self.vacancy(size)[..size];
        let identity = TileIdentity::of(key, tile, dtype);
        let element = if effort > Effort::None { Encoder::repeated(tile, dtype) } else { None };
        let (codec, length) = element.map_or((Codec::Raw, size), |one| (Codec::Repeat, one.len()));
        self.accept(identity, codec, length);
        identity.hash
    }

    /// Encodes the tile that lies in `slices` straight from there, if the window codec is the one for
    /// it. Returns its hash, and how many of its elements are NaN or infinite.
    pub fn accept_in_one_pass(
        &mut self,
        key: TileKey,
        slices: &[&[u8]],
        dtype: DType,
        effort: Effort,
    ) -> Option<(Hash, u64)> {
        if is_repeated(slices, dtype) {
            return None;
        }
        let sample = Sample::of_parts(slices, dtype);
        let window = sample.window.filter(|_| !wants_planes(sample, effort))?;
        let size = slices.iter().map(|slice| slice.len()).sum();
        let encoded = encode_in_one_pass(slices, dtype, window, self.vacancy(size))?;
        let identity =
            TileIdentity { key, hash: encoded.hash, sketch: sketch(slices, size, dtype) };
        self.accept(identity, Codec::Window, encoded.length);
        Some((encoded.hash, encoded.nonfinite))
    }

    /// The bytes to write, padded to `alignment`. The buffer's room is free again afterwards.
    pub fn seal(&mut self, alignment: usize) -> &[u8] {
        let used = std::mem::take(&mut self.used);
        let end = used.next_multiple_of(alignment);
        self.bytes[used..end].fill(0);
        if let Some(last) = self.records.last_mut() {
            last.padding = (end - used) as u16;
        }
        &self.bytes[..end]
    }
}

/// Writes `tile` to `out` in the shortest form that `effort` allows.
pub(super) fn compress(
    encoder: &mut Encoder,
    tile: &[u8],
    dtype: DType,
    effort: Effort,
    out: &mut [u8],
) -> (Codec, usize) {
    let element = if effort > Effort::None { Encoder::repeated(tile, dtype) } else { None };
    if element.is_none() && effort >= Effort::Fast {
        let sample = Sample::of(tile, dtype);
        if wants_planes(sample, effort)
            && let Some(length) = encoder.planes(tile, dtype, out)
        {
            return (Codec::Planes, length);
        }
        if let Some(length) = sample.window.and_then(|window| window.encode(tile, out)) {
            return (Codec::Window, length);
        }
    }
    let (codec, bytes) = element.map_or((Codec::Raw, tile), |element| (Codec::Repeat, element));
    out[..bytes.len()].copy_from_slice(bytes);
    (codec, bytes.len())
}

fn wants_planes(sample: Sample, effort: Effort) -> bool {
    match effort {
        Effort::Full => true,
        Effort::Selective => sample.window.is_none() || sample.has_round_numbers,
        _ => false,
    }
}

/// Whether all elements in `slices`, each of which has several, are the same.
fn is_repeated(slices: &[&[u8]], dtype: DType) -> bool {
    let first = slices.first().and_then(|slice| slice.get(..dtype.size()));
    slices.iter().all(|slice| Encoder::repeated(slice, dtype) == first)
}

/// How hard to try on one tile.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Effort {
    None,
    /// Only what takes less time than writing the tile to any storage.
    Free,
    /// Also the window codec, which is about as fast as a copy.
    Fast,
    /// Also entropy coding, where it should gain far more than the window codec does.
    Selective,
    /// Entropy coding wherever it gains anything.
    Full,
}

impl Compression {
    /// What the command and the Python package call `none` or `float`. Any other name is `Auto`.
    pub fn from_name(name: &str) -> Self {
        match name {
            "none" => Self::None,
            "float" => Self::Float,
            _ => Self::Auto,
        }
    }
}
