//! T5X's msgpack files, in which a TensorStore spec stands for each array that is stored apart.

use shardkeep_array::{DType, Dims};

use crate::error::{Result, damaged, ensure, unsupported};
use crate::{Tree, Value, path, printable};

/// The msgpack file in a checkpoint's folder.
pub const FILE: &str = "checkpoint";

/// Whether a file that starts with these bytes is a map of T5X's two keys, in either order.
pub fn is_announced_by(start: &[u8]) -> bool {
    start.starts_with(b"\x82\xa7version") || start.starts_with(b"\x82\xa9optimizer")
}

/// Whether the file with this tree is of version 2, which stored bfloat16 arrays as uint16.
pub fn stores_bfloat16_as_uint16(tree: &Tree<usize>) -> bool {
    tree.get("optimizer").is_some() && tree.get("version") == Some(&Tree::Value(Value::Int(2)))
}

/// Where a zarr array of version 2 is, and what it must be like.
#[derive(Debug)]
pub struct Spec {
    /// Its folder, within that of the msgpack file.
    pub path: String,
    pub shape: Option<Dims>,
    pub dtype: Option<DType>,
}

fn text<'a>(tree: &'a Tree<usize>, key: &str) -> Option<&'a str> {
    if let Some(Tree::Value(Value::Str(text))) = tree.get(key) { Some(text) } else { None }
}

impl Spec {
    /// Whether `node` is a TensorStore spec of any kind.
    pub fn is_one(node: &Tree<usize>) -> bool {
        text(node, "driver").is_some() && node.get("kvstore").or(node.get("base")).is_some()
    }

    /// Accepts the specs that T5X writes. An error's text completes a sentence about the spec.
    pub fn decode(node: &Tree<usize>) -> Result<Self> {
        let driver = text(node, "driver").unwrap_or_default();
        if driver != "zarr" {
            return Err(unsupported!("has the driver {}, and not zarr", printable(driver)));
        }
        // With these, the leaf is only a view of the stored array.
        if let Some(key) = ["transform", "field"].into_iter().find(|key| node.get(*key).is_some()) {
            return Err(unsupported!("has a {key}, which T5X does not write"));
        }
        // The bucket in a spec is a dummy: T5X always reads beside the msgpack file.
        let is_folder = |kvstore: &&Tree<usize>| {
            matches!(text(kvstore, "driver"), Some("file" | "gfile" | "gcs"))
        };
        let kvstore = node.get("kvstore").filter(is_folder);
        let kvstore = kvstore.ok_or_else(|| unsupported!("has a kvstore that is not a folder"))?;
        // TensorStore before 0.1.14 put the path beside the kvstore.
        let [outer, inner] = [kvstore, node].map(|tree| text(tree, "path").unwrap_or_default());
        let path = path::join(outer, inner);
        ensure!(path::is_inside(&path), "leads outside its folder, to {}", printable(&path));
        let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        ensure!(!parts.is_empty(), "has no path");

        let length = |(_, length): &(Value, Tree<usize>)| match length {
            Tree::Value(Value::Int(length)) => usize::try_from(*length).ok(),
            _ => None,
        };
        let lengths = |shape: &Tree<usize>| {
            let lengths = shape.children().iter().map(length).collect::<Option<Dims>>();
            lengths.ok_or_else(|| damaged!("has a malformed shape"))
        };
        let shape = node.get("metadata").and_then(|metadata| metadata.get("shape"));
        Ok(Self {
            path: parts.join("/"),
            shape: shape.map(lengths).transpose()?,
            dtype: text(node, "dtype").and_then(DType::from_name),
        })
    }
}
