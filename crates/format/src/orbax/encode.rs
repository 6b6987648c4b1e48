//! Encodes the JSON files of a folder that is one tree, as zarr version 3 in OCDBT.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE;
use serde_json::{Map, Value as Json, json};

use super::{ARRAY_METADATA, SHARDINGS, STRINGS};
use crate::Container;
use crate::zarr::Version;

/// The class that reads a tree.
pub const TREE_HANDLER: &str =
    "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler";
/// Replicated on all devices, however many the reader has.
pub const EVERYWHERE: &str = r#"{"sharding_type": "NamedSharding", "shape": [-1], "axis_names": ["all"], "partition_spec": []}"#;

/// A node without children.
pub enum StoredLeaf {
    /// Orbax loads it to NumPy unless it is told a sharding, and so on any machine.
    Array,
    /// A `jax.Array`. Only as one does Orbax make PRNG keys of their data again.
    OnDevices {
        /// As `_sharding` spells it.
        sharding: Option<String>,
        shard: Vec<usize>,
        chunks: Vec<usize>,
        key_implementation: Option<String>,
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
        let mut write_shape = None;
        let value_type = match leaf {
            StoredLeaf::Array => "np.ndarray",
            StoredLeaf::OnDevices { sharding, shard, chunks, key_implementation } => {
                if let Some(sharding) = sharding {
                    self.shardings.insert(BASE64_URL_SAFE.encode(&name), sharding.into());
                }
                self.arrays.push(json!({"array_metadata": {
                    "param_name": name,
                    "write_shape": shard,
                    "chunk_shape": chunks,
                    "ext_metadata": key_implementation.map(|name| json!({"random_key_impl": name})),
                }}));
                write_shape = Some(shard);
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
        let key = |(container, key): &(Container, String)| {
            let key_type = if *container == Container::Dict { 2 } else { 1 };
            json!({"key": key, "key_type": key_type})
        };
        let mut entry = json!({
            "key_metadata": Vec::from_iter(route.iter().map(key)),
            "value_metadata": {"value_type": value_type, "skip_deserialize": !is_stored},
        });
        if let Some(shape) = write_shape {
            entry["value_metadata"]["write_shape"] = shape.into();
        }
        self.leaves.insert(python_tuple(route), entry);
    }

    /// Leaves out what Orbax notes only if it has a store of array metadata.
    pub fn omit_array_metadata(&mut self) {
        self.arrays.clear();
        for leaf in self.leaves.values_mut() {
            if let Json::Object(fields) = &mut leaf["value_metadata"] {
                fields.remove("write_shape");
            }
        }
    }

    /// The contents of `_METADATA`. The user's `metadata` is JSON.
    pub fn tree(&self, version: Version, metadata: &str) -> Vec<u8> {
        let layout = match version {
            Version::V2 => r#""use_zarr3": false, "zstd_checksums": true"#,
            Version::V3 => r#""use_zarr3": true"#,
        };
        let leaves = serde_json::to_string(&self.leaves).unwrap_or_default();
        format!(
            "{{\"tree_metadata\": {leaves}, \"use_ocdbt\": true, {layout}, \
             \"store_array_data_equal_to_fill_value\": true, \"custom_metadata\": {metadata}}}"
        )
        .into_bytes()
    }

    /// The other files that the tree needs, by name.
    pub fn side_files(&self) -> Vec<(String, String)> {
        let mut files = Vec::new();
        if !self.strings.is_empty() {
            files.push((STRINGS.into(), json!(self.strings).to_string()));
        }
        if !self.shardings.is_empty() {
            files.push((SHARDINGS.into(), json!(self.shardings).to_string()));
        }
        if !self.arrays.is_empty() {
            let arrays = json!({"array_metadatas": self.arrays});
            files.push((format!("{ARRAY_METADATA}/process_0"), arrays.to_string()));
        }
        files
    }
}

/// What `_CHECKPOINT_METADATA` says besides its times. Each field is JSON.
#[derive(Clone)]
pub struct StepFields {
    /// The class that reads the folder, or that of each item by its name.
    pub handlers: String,
    pub metadata: String,
    pub metrics: String,
}

impl StepFields {
    /// The contents of that file. The times are nanoseconds from 1970.
    pub fn encode(&self, began: u128, ended: Option<u128>) -> Vec<u8> {
        let Self { handlers, metadata, metrics } = self;
        let ended = ended.map_or("null".into(), |time| time.to_string());
        format!(
            "{{\"item_handlers\": {handlers}, \"metrics\": {metrics}, \"performance_metrics\": {{}}, \
             \"init_timestamp_nsecs\": {began}, \"commit_timestamp_nsecs\": {ended}, \
             \"custom_metadata\": {metadata}}}"
        )
        .into_bytes()
    }
}

fn python_tuple(route: &[(Container, String)]) -> String {
    let quote =
        |(_, key): &(_, String)| format!("'{}'", key.replace('\\', "\\\\").replace('\'', "\\'"));
    let keys: Vec<_> = route.iter().map(quote).collect();
    format!("({}{})", keys.join(", "), if keys.len() == 1 { "," } else { "" })
}
