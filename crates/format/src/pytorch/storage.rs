//! Storages: the runs of bytes outside the pickle, of which tensors are views.

use std::collections::HashMap;

use shardkeep_array::DType;

use super::objects::{Id, Object, Pickle};
use crate::zip::Member;

/// PyTorch's keys are numbers. Longer text is none, and is not looked up.
const LONGEST_KEY: usize = 256;

/// The storages of a file, and the position of each by its key.
#[derive(Default)]
pub(super) struct Storages {
    pub all: Vec<Storage>,
    pub positions: HashMap<String, usize>,
    pub byte_order: ByteOrder,
}

impl Storages {
    pub fn add(&mut self, key: &str, storage: Storage) {
        self.positions.insert(key.into(), self.all.len());
        self.all.push(storage);
    }
}

#[derive(Clone, Copy, Default)]
pub(super) enum ByteOrder {
    #[default]
    Little,
    Big,
    /// The older layout turns elements to little-endian, but cannot for a storage of plain bytes.
    BigIfUntyped,
}

#[derive(Debug)]
pub struct Storage {
    /// In bytes.
    pub length: u64,
    pub crc32: Option<u32>,
    pub(super) header: Header,
}

/// What precedes a storage's bytes.
#[derive(Debug)]
pub(super) enum Header {
    Zip(Member),
    /// The number of its elements, in eight bytes at `offset`.
    Count {
        offset: u64,
        count: u64,
    },
}

/// What the pickle says of a storage.
pub(super) struct Reference<'a> {
    pub key: &'a str,
    /// `None` for a storage of plain bytes, whose tensors name their own dtype.
    pub dtype: Option<DType>,
    pub count: usize,
    /// The first element that is meant. Early releases could store a view of a storage.
    pub first: usize,
}

impl<'a> Reference<'a> {
    pub fn decode(pickle: &'a Pickle, id: Id) -> Option<Self> {
        let Object::Persistent(description) = pickle.objects[id] else { return None };
        let [kind, class, key, _device, count, view @ ..] = pickle.items(description)? else {
            return None;
        };
        if pickle.text(*kind)? != "storage" {
            return None;
        }
        let first = match view.first().and_then(|&view| pickle.items(view)) {
            Some(view) => pickle.unsigned(*view.get(1)?)?,
            None => 0,
        };
        let dtype = match pickle.name(*class)?.1 {
            "UntypedStorage" | "_UntypedStorage" => None,
            class => Some(dtype_of(class)?),
        };
        let key = pickle.text(*key).filter(|key| key.len() <= LONGEST_KEY)?;
        Some(Self { key, dtype, count: pickle.unsigned(*count)?, first })
    }

    pub fn item_size(&self) -> usize {
        self.dtype.map_or(1, DType::size)
    }
}

/// Quantised tensors are not read, but the older layout needs the sizes of their storages.
fn dtype_of(class: &str) -> Option<DType> {
    Some(match class.strip_suffix("Storage")? {
        "Bool" => DType::Bool,
        "Char" | "QInt8" => DType::Int8,
        "Short" => DType::Int16,
        "Int" | "QInt32" => DType::Int32,
        "Long" => DType::Int64,
        "Byte" | "QUInt8" | "QUInt4x2" | "QUInt2x4" => DType::UInt8,
        "Half" => DType::Float16,
        "BFloat16" => DType::BFloat16,
        "Float" => DType::Float32,
        "Double" => DType::Float64,
        "ComplexFloat" => DType::Complex64,
        "ComplexDouble" => DType::Complex128,
        _ => return None,
    })
}
