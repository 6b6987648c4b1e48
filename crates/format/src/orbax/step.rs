//! `_CHECKPOINT_METADATA`: a step's items, its time, and what the user said about it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value as Json;

use crate::error::Result;
use crate::{KeyPath, Tree, Value, json};

/// What wrote an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handler {
    Tree,
    Json,
    /// One array, as a tree of one leaf.
    Array,
    /// A folder with one array or tree, and a folder with a JSON note on it.
    RandomKey,
    /// Orbax's own notes, which are not the user's data.
    Internal,
    Other,
}

impl Handler {
    fn of(class: &Json) -> Self {
        match class.as_str().and_then(|class| class.rsplit('.').next()).unwrap_or_default() {
            "PyTreeCheckpointHandler" | "BasePyTreeCheckpointHandler" => Self::Tree,
            "StandardCheckpointHandler" | "PyTreeHandler" => Self::Tree,
            "JsonCheckpointHandler" | "JsonHandler" | "MetricsHandler" => Self::Json,
            "ArrayCheckpointHandler" => Self::Array,
            "JaxRandomKeyCheckpointHandler" | "NumpyRandomKeyCheckpointHandler" => Self::RandomKey,
            "DescriptorHandler" | "DescriptorCheckpointHandler" => Self::Internal,
            _ => Self::Other,
        }
    }
}

#[derive(Debug, Default)]
pub struct StepMetadata {
    /// By name. Older versions list none.
    pub items: BTreeMap<String, Handler>,
    /// Set if the folder is itself the one item.
    pub handler: Option<Handler>,
    /// Milliseconds from 1970 to the commit.
    pub committed: Option<u64>,
    /// Whether it says that the save began, and not that it ended.
    pub is_open: bool,
    pub metadata: Option<Tree<usize>>,
    pub metrics: BTreeMap<String, Value>,
}

impl StepMetadata {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            #[serde(default)]
            item_handlers: Json,
            #[serde(default)]
            metrics: Json,
            init_timestamp_nsecs: Option<u64>,
            commit_timestamp_nsecs: Option<u64>,
            #[serde(alias = "custom")]
            custom_metadata: Option<Json>,
        }

        let fields: Fields = json::parse(&json::spell_out_surrogates(bytes))?;
        let handlers = &fields.item_handlers;
        let committed = fields.commit_timestamp_nsecs;
        let items = handlers.as_object().into_iter().flatten();
        Ok(Self {
            items: items.map(|(name, class)| (name.clone(), Handler::of(class))).collect(),
            handler: handlers.is_string().then(|| Handler::of(handlers)),
            committed: committed.map(|nanoseconds| nanoseconds / 1_000_000),
            is_open: fields.init_timestamp_nsecs.is_some() && committed.is_none(),
            metadata: fields.custom_metadata.as_ref().map(json::to_tree).transpose()?,
            metrics: by_name(&fields.metrics)?,
        })
    }
}

/// The leaves of a step's metrics, by name.
pub fn metrics(bytes: &[u8]) -> Result<BTreeMap<String, Value>> {
    by_name(&json::parse(&json::spell_out_surrogates(bytes))?)
}

fn by_name(nested: &Json) -> Result<BTreeMap<String, Value>> {
    let mut metrics = BTreeMap::new();
    let tree = json::to_tree(nested)?;
    tree.check_size()?;
    tree.walk(&mut |path, node| {
        if let Tree::Value(value) = node
            && node.is_leaf()
        {
            metrics.insert(KeyPath(path).name(), value.clone());
        }
        true
    });
    Ok(metrics)
}
