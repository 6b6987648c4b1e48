//! Recognises the calls by which PyTorch rebuilds a tensor.

use shardkeep_array::DType;

use super::leaf::{Leaf, Place, shortened};
use super::objects::{Id, Name, Pickle};
use super::storage::{ByteOrder, Reference, Storages};
use crate::error::{Result, damaged, ensure};
use crate::strided::Layout;
use crate::{ArrayInfo, Role, Value};

const UTILS: &str = "torch._utils";
/// A parameter may hold a tensor that has attributes, and that was copied from a device.
const MOST_WRAPPERS: usize = 4;

/// `None` if the object is no tensor.
pub(super) fn decode(pickle: &Pickle, id: Id, storages: &Storages) -> Result<Option<Leaf>> {
    let unreadable = |what: &str| Ok(Some(Leaf::unreadable(what)));
    let mut made = pickle.made_by(id);
    for _ in 0..=MOST_WRAPPERS {
        let Some((name, arguments)) = made else { break };
        made = match (name, arguments) {
            ((UTILS, "_rebuild_tensor"), [_, _, _, _])
            | ((UTILS, "_rebuild_tensor_v2"), [_, _, _, _, _, _] | [_, _, _, _, _, _, _]) => {
                return view(pickle, arguments, None, arguments.get(6), storages).map(Some);
            }
            ((UTILS, "_rebuild_tensor_v3"), [_, _, _, _, _, _, dtype, flags @ ..]) => {
                let dtype = pickle.name(*dtype).ok_or_else(malformed)?;
                return view(pickle, arguments, Some(dtype), flags.first(), storages).map(Some);
            }
            (
                (UTILS, "_rebuild_parameter" | "_rebuild_parameter_with_state")
                | (UTILS, "_rebuild_device_tensor_from_cpu_tensor")
                | ("torch.nn.parameter", "Parameter"),
                &[tensor, ..],
            ) => pickle.made_by(tensor),
            (
                ("torch._tensor" | "torch.tensor", "_rebuild_from_type" | "_rebuild_from_type_v2"),
                &[function, class, arguments, _attributes],
            ) => match pickle.name(class).ok_or_else(malformed)? {
                ("torch", "Tensor") => pickle.name(function).zip(pickle.items(arguments)),
                // A subclass may give its elements another meaning, as those of quantisers do.
                (_, class) => {
                    return unreadable(&format!("a tensor of the subclass {}", shortened(class)));
                }
            },
            ((UTILS, "_rebuild_sparse_tensor"), _) => return unreadable("a sparse tensor"),
            ((UTILS, "_rebuild_qtensor"), _) => return unreadable("a quantised tensor"),
            ((UTILS, "_rebuild_nested_tensor"), _) => return unreadable("a nested tensor"),
            ((UTILS, "_rebuild_meta_tensor_no_storage"), _) => {
                return unreadable("a meta tensor without data");
            }
            _ => None,
        };
    }
    Ok(None)
}

fn malformed() -> crate::FormatError {
    damaged!("has a malformed tensor")
}

/// The tensor whose first `arguments` are a storage, an offset, a shape and strides.
fn view(
    pickle: &Pickle,
    arguments: &[Id],
    dtype: Option<Name<'_>>,
    flags: Option<&Id>,
    storages: &Storages,
) -> Result<Leaf> {
    let shape = pickle.dims(arguments[2])?;
    let unreadable = |why| Ok(Leaf::Unreadable(ArrayInfo::unreadable(shape.clone(), why)));
    let Some(reference) = Reference::decode(pickle, arguments[0]) else {
        return unreadable("has a kind of storage that Shardkeep cannot read".into());
    };
    let dtype = match dtype {
        None => reference.dtype.unwrap_or(DType::UInt8),
        Some((_, name)) => match dtype_named(name) {
            Some(dtype) => dtype,
            None => {
                let name = shortened(name);
                return unreadable(format!("has the dtype {name}, which Shardkeep cannot read"));
            }
        },
    };
    let Some(negated) = flags.map_or(Some([false; 2]), |&flags| negated(pickle, flags, dtype))
    else {
        return unreadable(
            "has a flag that changes its values, and that Shardkeep cannot apply".into(),
        );
    };
    let mut layout =
        Layout::new(shape, dtype, &pickle.dims(arguments[3])?).ok_or_else(malformed)?;
    layout.negated = negated;
    layout.big_endian = match storages.byte_order {
        ByteOrder::Little => false,
        ByteOrder::Big => true,
        ByteOrder::BigIfUntyped => reference.dtype.is_none(),
    };

    let key = shortened(reference.key);
    let storage = *(storages.positions.get(reference.key))
        .ok_or_else(|| damaged!("lacks the storage {key}, which a tensor needs"))?;
    let skipped = pickle.unsigned(arguments[1]).ok_or_else(malformed)?;
    let bytes = |count: usize, size: usize| count as u128 * size as u128;
    let offset = match layout.span() {
        0 => 0,
        _ => bytes(reference.first, reference.item_size()) + bytes(skipped, dtype.size()),
    };
    let fits = offset + u128::from(layout.span()) <= storages.all[storage].length.into();
    ensure!(fits, "has a tensor that reaches past the end of the storage {key}");
    let place = Place::Storage { storage, offset: offset as u64 };
    Ok(Leaf::Array { layout, role: Role::Array, place })
}

/// PyTorch's names are NumPy's and ml_dtypes'. Its integers of under a byte are only placeholders,
/// which say nothing of how they are packed.
fn dtype_named(name: &str) -> Option<DType> {
    use DType::{Int1, Int2, Int4, UInt1, UInt2, UInt4};
    DType::from_name(name).filter(|dtype| ![Int1, Int2, Int4, UInt1, UInt2, UInt4].contains(dtype))
}

/// [`Layout::negated`] for a tensor with these flags, by which PyTorch puts off a conjugation or a
/// negation. `None` unless they only change signs.
fn negated(pickle: &Pickle, flags: Id, dtype: DType) -> Option<[bool; 2]> {
    if pickle.value(flags) == Some(&Value::None) {
        return Some([false; 2]);
    }
    let is_complex = dtype.component() != dtype;
    let has_sign_bit = dtype.component().is_float() && dtype.size() > 1;
    let [mut real, mut imaginary] = [false; 2];
    for &[key, value] in pickle.entries(flags).filter(|entries| entries.len() <= 2)? {
        match (pickle.text(key)?, pickle.value(value)?) {
            ("conj", Value::Bool(true)) => imaginary ^= is_complex,
            ("neg", Value::Bool(true)) if has_sign_bit => [real, imaginary] = [!real, !imaginary],
            _ => return None,
        }
    }
    Some([real, imaginary])
}
