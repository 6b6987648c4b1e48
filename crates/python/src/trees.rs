//! Values and flat trees, between Python and Rust.

use std::collections::BTreeMap;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyComplex, PyFloat, PyInt, PyString, PyTuple};
use shardkeep::engine::format::native::ObjectNotes;
use shardkeep::engine::format::{self, ArrayInfo, KeyPath, Node, Role};
use shardkeep::{Error, Tree, Value};

use crate::errors::{misuse, raise};
use crate::records::{class, members, record};

record! {
    struct Entry<'py> { key: Bound<'py, PyAny>, kind: Bound<'py, PyString>, content: Bound<'py, PyAny> }
}
record! { struct KeyRole { implementation: String } }
record! { struct Objects { shared: Vec<Vec<String>>, child_names: BTreeMap<String, Vec<String>> } }

impl Objects {
    pub fn into_engine(self) -> ObjectNotes {
        ObjectNotes { shared: self.shared, child_names: self.child_names }
    }
}

pub fn to_value(object: &Bound<'_, PyAny>) -> PyResult<Value> {
    Ok(if let Ok(text) = object.cast::<PyString>() {
        Value::Str(text.to_str()?.to_owned())
    } else if object.is_none() {
        Value::None
    } else if let Ok(truth) = object.cast::<PyBool>() {
        Value::Bool(truth.is_true())
    } else if let Ok(float) = object.cast::<PyFloat>() {
        Value::Float(float.value())
    } else if let Ok(complex) = object.cast::<PyComplex>() {
        Value::Complex(complex.real(), complex.imag())
    } else if let Ok(bytes) = object.cast::<PyBytes>() {
        Value::Bytes(bytes.as_bytes().to_vec())
    } else if let Ok(items) = object.cast::<PyTuple>() {
        Value::Tuple(items.iter().map(|item| to_value(&item)).collect::<PyResult<_>>()?)
    } else if let Ok(int) = object.extract() {
        Value::Int(int)
    } else {
        Value::BigInt(object.py().import("builtins")?.call_method1("hex", (object,))?.extract()?)
    })
}

pub fn from_value<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::None => py.None().into_bound_py_any(py),
        Value::Bool(truth) => truth.into_bound_py_any(py),
        Value::Int(int) => int.into_bound_py_any(py),
        Value::BigInt(digits) => py.get_type::<PyInt>().call1((digits, 16)),
        Value::Float(float) => float.into_bound_py_any(py),
        Value::Complex(real, imaginary) => {
            Ok(PyComplex::from_doubles(py, *real, *imaginary).into_any())
        }
        Value::Str(text) => text.into_bound_py_any(py),
        Value::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Value::Tuple(items) => {
            let items =
                items.iter().map(|item| from_value(py, item)).collect::<PyResult<Vec<_>>>()?;
            Ok(PyTuple::new(py, items)?.into_any())
        }
        _ => Err(misuse("an unknown kind of value")),
    }
}

pub fn to_tree(entries: &[Entry<'_>]) -> PyResult<Tree<usize>> {
    let convert = |Entry { key, kind, content }: &Entry<'_>| {
        let node = match kind.to_str()? {
            "array" => Node::Array(content.extract()?),
            "value" => Node::Value(to_value(content)?),
            "placeholder" => Node::Placeholder,
            "dict" => Node::Dict(content.extract()?),
            "list" => Node::List(content.extract()?),
            "tuple" => Node::Tuple(content.extract()?),
            "per_process" => Node::PerProcess(content.extract()?),
            _ => return Err(misuse("an unknown kind of node")),
        };
        Ok((to_value(key)?, node))
    };
    Tree::unflatten(entries.iter().map(convert).collect::<PyResult<_>>()?)
        .map_err(|why| raise(Error::unsupported(format!("cannot save a tree that {why}"))))
}

pub fn from_tree<'py>(py: Python<'py>, tree: &Tree<usize>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let entry = class(py, "Entry")?;
    let names = ["ARRAY", "VALUE", "PLACEHOLDER", "DICT", "LIST", "TUPLE", "PER_PROCESS"];
    let [array, value, placeholder, dict, list, tuple, per_process] =
        members(py, "NodeKind", names)?;
    let convert = |(key, node): (Value, Node)| {
        let (kind, content) = match node {
            Node::Array(number) => (&array, number.into_bound_py_any(py)),
            Node::Value(content) => (&value, from_value(py, &content)),
            Node::Placeholder => (&placeholder, from_value(py, &Value::None)),
            Node::Dict(count) => (&dict, count.into_bound_py_any(py)),
            Node::List(count) => (&list, count.into_bound_py_any(py)),
            Node::Tuple(count) => (&tuple, count.into_bound_py_any(py)),
            Node::PerProcess(count) => (&per_process, count.into_bound_py_any(py)),
        };
        entry.call1((from_value(py, &key)?, kind, content?))
    };
    tree.flatten().into_iter().map(convert).collect()
}

pub fn to_role(role: &Bound<'_, PyAny>) -> PyResult<Role> {
    let Ok(member) = role.cast::<PyString>() else {
        return Ok(Role::PrngKey(role.extract::<KeyRole>()?.implementation));
    };
    Ok(match member.to_str()? {
        "array" => Role::Array,
        "weak" => Role::Weak,
        "scalar" => Role::Scalar,
        "bytes" => Role::Bytes,
        "text" => Role::Text,
        _ => return Err(misuse("an unknown role")),
    })
}

pub fn from_arrays<'py>(py: Python<'py>, arrays: &[ArrayInfo]) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let stored_array = class(py, "StoredArray")?;
    let [plain, weak, scalar, bytes, text] =
        members(py, "Role", ["ARRAY", "WEAK", "SCALAR", "BYTES", "TEXT"])?;
    let convert = |array: &ArrayInfo| {
        let role = match &array.role {
            Role::Array => plain.clone(),
            Role::Weak => weak.clone(),
            Role::Scalar => scalar.clone(),
            Role::Bytes => bytes.clone(),
            Role::Text => text.clone(),
            Role::PrngKey(implementation) => class(py, "KeyRole")?.call1((implementation,))?,
            Role::Unreadable(array) => {
                let error = if array.is_damage { "CorruptError" } else { "UnsupportedError" };
                let error = py.import("shardkeep._errors")?.getattr(error)?;
                let advice = crate::errors::advice_for(shardkeep::Hint::SelectOthers);
                class(py, "UnreadableRole")?.call1((&array.reason, error, advice))?
            }
        };
        stored_array.call1((PyTuple::new(py, &array.shape)?, array.dtype.name(), role))
    };
    arrays.iter().map(convert).collect()
}

#[pyfunction]
pub fn leaf_name(path: Vec<Bound<'_, PyAny>>) -> PyResult<String> {
    let keys = path.iter().map(to_value).collect::<PyResult<Vec<_>>>()?;
    Ok(KeyPath(&keys.iter().collect::<Vec<_>>()).name())
}

#[pyfunction]
pub fn printable(text: &Bound<'_, PyString>) -> String {
    format::printable(&text.to_string_lossy())
}

#[pyfunction]
pub fn value_to_json(value: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(serde_json::Value::from(to_value(value)?).to_string())
}

#[pyfunction]
pub fn value_from_json<'py>(py: Python<'py>, json: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    from_value(py, &serde_json::from_slice(json).map_err(|_| misuse("a malformed value"))?)
}
