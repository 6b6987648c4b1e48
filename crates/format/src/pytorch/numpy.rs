//! Recognises the calls by which NumPy rebuilds a scalar or an array, whose bytes are in the pickle.

use std::sync::Arc;

use shardkeep_array::{DType, Dims, byte_size};

use super::leaf::{Leaf, Place};
use super::objects::{Id, Pickle};
use crate::error::{Result, damaged};
use crate::strided::Layout;
use crate::zarr::element;
use crate::{Role, Value};

/// What NumPy passes to the function that rebuilds an array.
struct Parts {
    dtype: Id,
    bytes: Id,
    /// A scalar has none.
    shape: Option<Id>,
    is_column_major: bool,
}

/// `None` if the object is neither.
pub(super) fn decode(pickle: &Pickle, id: Id) -> Result<Option<Leaf>> {
    let Some(parts) = parts(pickle, id) else { return Ok(None) };
    let Some((dtype, big_endian)) = dtype(pickle, parts.dtype) else {
        return Ok(Some(Leaf::unreadable("a NumPy array of text, objects or the like")));
    };
    let shape = parts.shape.map_or(Ok(Dims::new()), |shape| pickle.dims(shape))?;
    let malformed = || damaged!("has a malformed NumPy array");
    // Python 2's byte strings pass for text where they happen to be UTF-8.
    let as_text = || pickle.text(parts.bytes).map(Vec::from);
    let bytes = (pickle.bytes(parts.bytes)?.or_else(as_text))
        .filter(|bytes| byte_size(&shape, dtype.size()) == Some(bytes.len()))
        .ok_or_else(malformed)?;
    let stride = |axis: usize| match parts.is_column_major {
        true => shape[..axis].iter().product(),
        false => shape[axis + 1..].iter().product(),
    };
    let strides: Vec<usize> = (0..shape.len()).map(stride).collect();
    let mut layout = Layout::new(shape, dtype, &strides).ok_or_else(malformed)?;
    layout.big_endian = big_endian;
    let role = if parts.shape.is_some() { Role::Array } else { Role::Scalar };
    Ok(Some(Leaf::Array { layout, role, place: Place::Pickle(Arc::new(bytes)) }))
}

fn parts(pickle: &Pickle, id: Id) -> Option<Parts> {
    let call = pickle.call(id)?;
    let ((module, function), arguments) = pickle.signature(call)?;
    let module = module.strip_prefix("numpy.core.").or(module.strip_prefix("numpy._core."))?;
    match (module, function, arguments) {
        ("multiarray", "scalar", &[dtype, bytes]) => {
            Some(Parts { dtype, bytes, shape: None, is_column_major: false })
        }
        ("multiarray", "_reconstruct", &[class, ..])
            if pickle.name(class)? == ("numpy", "ndarray") =>
        {
            let &[_version, shape, dtype, order, bytes] = pickle.items(call.state?)? else {
                return None;
            };
            let &Value::Bool(is_column_major) = pickle.value(order)? else { return None };
            Some(Parts { dtype, bytes, shape: Some(shape), is_column_major })
        }
        ("numeric", "_frombuffer", &[bytes, dtype, shape, order]) => {
            let order = pickle.text(order).filter(|order| ["C", "F"].contains(order))?;
            Some(Parts { dtype, bytes, shape: Some(shape), is_column_major: order == "F" })
        }
        _ => None,
    }
}

/// A dtype of numbers, and whether it is big-endian.
fn dtype(pickle: &Pickle, id: Id) -> Option<(DType, bool)> {
    let call = pickle.call(id)?;
    let (("numpy", "dtype"), &[code, ..]) = pickle.signature(call)? else { return None };
    let order = *pickle.items(call.state?)?.get(1)?;
    let short = |id| pickle.text(id).filter(|text| text.len() <= "c16".len());
    element::dtype(&format!("{}{}", short(order)?, short(code)?).into()).ok()
}
