//! Arrays in host memory, as the Rust API takes and gives them.

use std::fmt;
use std::sync::Arc;

use shardkeep_array::{DType, Region, byte_size};
use shardkeep_format::native::Layout;
use shardkeep_format::{ArrayInfo, Role};

use crate::formats::native::write::Bytes;
use crate::{Error, Result};

/// An array in one or more shards, each little-endian and row-major. Clones share the bytes.
#[derive(Clone)]
pub struct Array {
    pub(crate) info: ArrayInfo,
    pub(crate) layout: Layout,
    pub(crate) shards: Vec<Bytes>,
}

impl Array {
    /// An array in one piece.
    pub fn new(
        dtype: DType,
        shape: &[usize],
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::sharded(dtype, shape, &[], [bytes])
    }

    /// An array that is cut into `grid[i]` shards along axis `i`; later axes are not cut. `shards`
    /// come in row-major order. An axis of length `n` is cut every `n.div_ceil(grid[i])` elements.
    pub fn sharded<B: AsRef<[u8]> + Send + Sync + 'static>(
        dtype: DType,
        shape: &[usize],
        grid: &[usize],
        shards: impl IntoIterator<Item = B>,
    ) -> Result<Self> {
        let shards: Vec<_> = shards.into_iter().map(|bytes| Arc::new(bytes) as Bytes).collect();
        let info = ArrayInfo { shape: shape.into(), dtype, role: Role::Array };
        let layout = Layout { grid: grid.into(), holders: vec![0; shards.len()], sharding: None };
        let array = Self { info, layout, shards };
        let is_cut = grid.len() <= shape.len() && byte_size(grid, 1) == Some(array.shards.len());
        let fits = |(region, bytes): (Region, &[u8])| region.len() * dtype.size() == bytes.len();
        if is_cut
            && !grid.contains(&0)
            && byte_size(shape, dtype.size()).is_some()
            && array.shards().all(fits)
        {
            return Ok(array);
        }
        Err(Error::mismatch(format!("the bytes do not make a {dtype}{shape:?} cut by {grid:?}")))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.info.dtype
    }

    /// The length of each axis of the whole array.
    pub fn shape(&self) -> &[usize] {
        &self.info.shape
    }

    /// Each shard's place in the array, and its bytes.
    pub fn shards(&self) -> impl Iterator<Item = (Region, &[u8])> {
        let grid = self.layout.shards(self.shape());
        self.shards.iter().enumerate().map(move |(i, bytes)| (grid.cell(i), (**bytes).as_ref()))
    }

    /// The bytes of an array that is in one piece, as every loaded array is.
    pub fn bytes(&self) -> Option<&[u8]> {
        if let [whole] = &self.shards[..] { Some((**whole).as_ref()) } else { None }
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype(), self.shape())
    }
}
