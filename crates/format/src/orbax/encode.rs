//! Encodes the JSON files of a folder that is one tree, as zarr version 2 in OCDBT.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE;
use serde_json::{Map, Value as Json, json};

use super::{ARRAY_METADATA, SHARDINGS, STRINGS};
use crate::Container;

const HANDLER: &str =
    "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler";
/// Replicated on all devices, however many the reader has.
const EVERYWHERE: &str = r#"{"sharding_type": "NamedSharding", "shape": [-1], "axis_names": ["all"], "partition_spec": []}"#;

/// A node without children.
pub enum StoredLeaf {
    /// Orbax loads it to NumPy unless it is told a sharding, and so on any machine.
    Array,
    /// The data of PRNG keys, which Orbax makes keys again only as a `jax.Array`.
    Keys {
        implementation: String,
        shape: Vec<usize>,
        chunks: Vec<usize>,
    },
    Number,
    Text(String),
    None,
    Empty(Container),
}

/// The files that describe a tree, built up leaf by leaf.
#[derive(Default)]
pub struct Description {
    leaves: Map<String, Json>,
    strings: Map<String, Json>,
    shardings: Map<String, Json>,
    arrays: Vec<Json>,
}

/// The name under which Orbax stores the leaf at the end of `route`.
pub fn stored_name(route: &[(Container, String)]) -> String {
    route.iter().map(|(_, key)| key.as_str()).collect::<Vec<_>>().join(".")
}

impl Description {
    /// `route` has each key with the container that it indexes.
    pub fn add(&mut self, route: &[(Container, String)], leaf: StoredLeaf) {
        let name = stored_name(route);
        let is_stored = !matches!(leaf, StoredLeaf::None | StoredLeaf::Empty(_));
        let value_type = match leaf {
            StoredLeaf::Array => "np.ndarray",
            StoredLeaf::Keys { implementation, shape, chunks } => {
                self.shardings.insert(BASE64_URL_SAFE.encode(&name), EVERYWHERE.into());
                self.arrays.push(json!({"array_metadata": {
                    "param_name": name,
                    "write_shape": shape,
                    "chunk_shape": chunks,
                    "ext_metadata": {"random_key_impl": implementation},
                }}));
                "jax.Array"
            }
            StoredLeaf::Number => "scalar",
            StoredLeaf::Text(text) => {
                self.strings.insert(name, text.into());
                "string"
            }
            StoredLeaf::None => "None",
            StoredLeaf::Empty(Container::Dict) => "Dict",
            StoredLeaf::Empty(Container::Tuple) => "Tuple",
            StoredLeaf::Empty(_) => "List",
        };
        let key = |(container, key): &(Container, String)| json!({"key": key, "key_type": if *container == Container::Dict { 2 } else { 1 }});
        let entry = json!({
            "key_metadata": Vec::from_iter(route.iter().map(key)),
            "value_metadata": {"value_type": value_type, "skip_deserialize": !is_stored},
        });
        self.leaves.insert(python_tuple(route), entry);
    }

    /// The contents of `_METADATA`.
    pub fn tree(&self) -> Vec<u8> {
        let fields = json!({
            "tree_metadata": self.leaves,
            "use_ocdbt": true,
            "use_zarr3": false,
            "store_array_data_equal_to_fill_value": true,
            "custom_metadata": null,
        });
        fields.to_string().into_bytes()
    }

    /// The other files that the tree needs, by name.
    pub fn side_files(&self) -> Vec<(String, String)> {
        let mut files = Vec::new();
        if !self.strings.is_empty() {
            files.push((STRINGS.into(), json!(self.strings).to_string()));
        }
        if !self.arrays.is_empty() {
            files.push((SHARDINGS.into(), json!(self.shardings).to_string()));
            let arrays = json!({"array_metadatas": self.arrays});
            files.push((format!("{ARRAY_METADATA}/process_0"), arrays.to_string()));
        }
        files
    }
}

/// The contents of `_CHECKPOINT_METADATA`. `metadata` and `metrics` are JSON, and the times are
/// nanoseconds from 1970.
pub fn step(metadata: &str, metrics: &str, began: u128, ended: Option<u128>) -> Vec<u8> {
    let ended = ended.map_or("null".into(), |time| time.to_string());
    format!(
        "{{\"item_handlers\": \"{HANDLER}\", \"metrics\": {metrics}, \"performance_metrics\": {{}}, \
         \"init_timestamp_nsecs\": {began}, \"commit_timestamp_nsecs\": {ended}, \
         \"custom_metadata\": {metadata}}}"
    )
    .into_bytes()
}

fn python_tuple(route: &[(Container, String)]) -> String {
    let quote =
        |(_, key): &(_, String)| format!("'{}'", key.replace('\\', "\\\\").replace('\'', "\\'"));
    let keys: Vec<_> = route.iter().map(quote).collect();
    format!("({}{})", keys.join(", "), if keys.len() == 1 { "," } else { "" })
}
