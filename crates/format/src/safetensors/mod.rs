//! safetensors: the length of a JSON header, the header, then the tensors back to back.

pub mod encode;
mod header;

pub use header::{Header, Index};
use shardkeep_array::DType;

/// The format's names for dtypes.
pub const DTYPES: &[(&str, DType)] = &[
    ("BOOL", DType::Bool),
    ("I8", DType::Int8),
    ("I16", DType::Int16),
    ("I32", DType::Int32),
    ("I64", DType::Int64),
    ("U8", DType::UInt8),
    ("U16", DType::UInt16),
    ("U32", DType::UInt32),
    ("U64", DType::UInt64),
    ("F8_E4M3", DType::Float8E4M3Fn),
    ("F8_E4M3FNUZ", DType::Float8E4M3Fnuz),
    ("F8_E5M2", DType::Float8E5M2),
    ("F8_E5M2FNUZ", DType::Float8E5M2Fnuz),
    ("F8_E8M0", DType::Float8E8M0Fnu),
    ("BF16", DType::BFloat16),
    ("F16", DType::Float16),
    ("F32", DType::Float32),
    ("F64", DType::Float64),
    ("C64", DType::Complex64),
];
