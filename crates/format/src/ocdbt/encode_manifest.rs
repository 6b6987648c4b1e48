//! Adds a version to a manifest, and keeps the older ones in its tree of versions.
//!
//! With an arity of `n`, the manifest holds the versions since the last multiple of `n`. Older ones
//! are in leaves of `n`, under at most one node of each height, which fill like a counter's digits.

use serde::Deserialize;
use serde_json::Value as Json;

use super::encode_fields::{Body, NewFile};
use super::fields::{Fields, FileTable, unwrap};
use super::{Config, MANIFEST_MAGIC, Manifest, Reference, Version, manifest};
use crate::error::{Result, damaged, ensure, unsupported};
use crate::json;

const VERSIONS_MAGIC: u32 = 0x0cdb_1234;

impl Config {
    /// From the `config` of a TensorStore spec, with TensorStore's defaults. `uuid` is random.
    pub fn from_json(text: &str, mut uuid: [u8; 16]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Given {
            uuid: Option<String>,
            manifest_kind: Option<String>,
            max_inline_value_bytes: Option<u32>,
            max_decoded_node_bytes: Option<u32>,
            version_tree_arity_log2: Option<u8>,
        }
        let given: Given = json::parse(text.as_bytes())?;
        let all: Json = json::parse(text.as_bytes())?;
        if let Some(digits) = given.uuid {
            hex::decode_to_slice(digits, &mut uuid)
                .map_err(|_| damaged!("has a malformed uuid"))?;
        }
        let level = all["compression"]["level"].as_i64().and_then(|level| level.try_into().ok());
        let config = Self {
            uuid,
            is_numbered: given.manifest_kind.is_some_and(|kind| kind != "single"),
            max_inline_value_bytes: given.max_inline_value_bytes.unwrap_or(100).into(),
            max_decoded_node_bytes: given.max_decoded_node_bytes.unwrap_or(8 << 20).into(),
            version_tree_arity_log2: given.version_tree_arity_log2.unwrap_or(4),
            zstd_level: (all.get("compression") != Some(&Json::Null)).then(|| level.unwrap_or(0)),
        };
        config.check_writable().map(|()| config)
    }

    pub fn check_writable(&self) -> Result<()> {
        if self.is_numbered {
            return Err(unsupported!("has numbered manifests, which Shardkeep cannot write"));
        }
        ensure!((1..=16).contains(&self.version_tree_arity_log2), "has an impossible arity");
        ensure!(self.max_inline_value_bytes <= 1 << 20, "inlines values of over 1 MiB");
        Ok(())
    }
}

/// A node of the tree of versions, as its parent has it.
struct Branch {
    height: u8,
    newest: u64,
    node: Reference,
    generations: u64,
    oldest_time: u64,
}

/// All that a manifest says.
pub struct History {
    pub manifest: Manifest,
    /// The highest first.
    branches: Vec<Branch>,
}

impl History {
    pub fn new(config: Config) -> Self {
        Self { manifest: Manifest { config, versions: Vec::new() }, branches: Vec::new() }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let body = unwrap(bytes, MANIFEST_MAGIC)?;
        let mut fields = Fields::new(&body);
        let config = manifest::config(&mut fields)?;
        config.check_writable()?;
        let table = Fields::new(&body[fields.at..]).file_table("")?;
        let versions = manifest::versions(&mut fields)?;
        let mut branches = decode_branches(&mut fields, &table, 0)?;
        for branch in &mut branches {
            [branch.height] = fields.array()?;
        }
        ensure!(branches.iter().all(|branch| (1..64).contains(&branch.height)), "is malformed");
        Ok(Self { manifest: Manifest { config, versions }, branches })
    }

    /// The nodes whose bytes [`add`](Self::add) needs.
    pub fn wanted(&self) -> impl Iterator<Item = &Reference> {
        self.branches.iter().filter(|_| self.is_full()).map(|branch| &branch.node)
    }

    fn newest(&self) -> u64 {
        self.manifest.versions.last().map_or(0, |version| version.generation)
    }

    fn is_full(&self) -> bool {
        let arity = 1 << self.manifest.config.version_tree_arity_log2;
        self.newest() > 0 && self.newest().is_multiple_of(arity)
    }

    /// Makes `version`, at the time `now`, the newest, and returns the manifest. `fetched` has the
    /// bytes of the [`wanted`](Self::wanted) nodes, and `file` gets any new ones.
    pub fn add(
        mut self,
        version: Version,
        now: u64,
        fetched: Vec<Vec<u8>>,
        file: &mut NewFile,
    ) -> Result<Vec<u8>> {
        // Times must rise, whatever the clocks say.
        let after = self.manifest.versions.last().map_or(0, |v| v.commit_time.saturating_add(1));
        let generation = self.newest().checked_add(1).ok_or_else(|| damaged!("is full"))?;
        if self.is_full() {
            self.retire(fetched, file)?;
        }
        let Manifest { config, mut versions } = self.manifest;
        versions.push(Version { generation, commit_time: now.max(after), ..version });

        let mut body = Body(config.uuid.into());
        body.column([0, config.max_inline_value_bytes, config.max_decoded_node_bytes], |n| n);
        body.0.extend([config.version_tree_arity_log2, config.zstd_level.is_some().into()]);
        body.0.extend(config.zstd_level.iter().flat_map(|level| level.to_le_bytes()));
        let roots = roots(&versions);
        let files = body.file_table(roots.iter().chain(self.branches.iter().map(|b| &b.node)));
        encode_versions(&mut body, &versions, &roots, &files[..roots.len()]);
        encode_branches(&mut body, &self.branches, &files[roots.len()..]);
        body.0.extend(self.branches.iter().map(|branch| branch.height));
        Ok(body.wrap(MANIFEST_MAGIC, &config))
    }

    /// Moves the manifest's own versions into a leaf, and that into the tree.
    fn retire(&mut self, mut fetched: Vec<Vec<u8>>, file: &mut NewFile) -> Result<()> {
        let newest = self.newest();
        let versions = std::mem::take(&mut self.manifest.versions);
        let config = &self.manifest.config;
        let bits = config.version_tree_arity_log2;
        let roots = roots(&versions);
        let mut body = Body(vec![bits, 0]);
        let files = body.file_table(roots.iter());
        encode_versions(&mut body, &versions, &roots, &files);
        let mut carried = Some(Branch {
            height: 0,
            newest,
            node: file.add(&body.wrap(VERSIONS_MAGIC, config)),
            generations: versions.len() as u64,
            oldest_time: versions[0].commit_time,
        });
        let mut lowest_first = Vec::new();
        while let Some(child) = carried.take() {
            let height = child.height + 1;
            let mut children = Vec::new();
            let shift = u32::from(bits) * (u32::from(height) + 1);
            let span = |branch: &Branch| branch.newest.saturating_sub(1).checked_shr(shift);
            if let Some(sibling) = self.branches.pop_if(|branch| branch.height == height) {
                let bytes = fetched.pop().unwrap_or_default();
                if span(&sibling) == span(&child) {
                    children = decode_children(&bytes, &sibling)?;
                } else {
                    carried = Some(sibling);
                }
            }
            let newest = child.newest;
            children.push(child);
            let mut body = Body(vec![bits, height]);
            let files = body.file_table(children.iter().map(|child| &child.node));
            encode_branches(&mut body, &children, &files);
            let node = file.add(&body.wrap(VERSIONS_MAGIC, config));
            let generations =
                children.iter().fold(0, |n, child| child.generations.saturating_add(n));
            let oldest_time = children[0].oldest_time;
            lowest_first.push(Branch { height, newest, node, generations, oldest_time });
        }
        self.branches.extend(lowest_first.into_iter().rev());
        Ok(())
    }
}

/// A version without keys has a root too, at an impossible place.
fn roots(versions: &[Version]) -> Vec<Reference> {
    let none = Reference { file: "".into(), base: 0, offset: u64::MAX, length: u64::MAX };
    versions.iter().map(|version| version.root.as_ref().unwrap_or(&none).clone()).collect()
}

fn encode_versions(body: &mut Body, versions: &[Version], roots: &[Reference], files: &[u64]) {
    body.varint(versions.len() as u64);
    body.column(versions, |version| version.generation);
    body.0.extend(versions.iter().map(|version| version.height));
    body.column(files, |&file| file);
    body.column(roots, |root| root.offset);
    body.column(roots, |root| root.length);
    body.column(versions, |version| version.keys);
    body.column(versions, |version| version.tree_bytes);
    body.column(versions, |version| version.indirect_value_bytes);
    body.0.extend(versions.iter().flat_map(|version| version.commit_time.to_le_bytes()));
}

fn encode_branches(body: &mut Body, branches: &[Branch], files: &[u64]) {
    body.varint(branches.len() as u64);
    body.column(branches, |branch| branch.newest);
    body.column(files, |&file| file);
    body.column(branches, |branch| branch.node.offset);
    body.column(branches, |branch| branch.node.length);
    body.column(branches, |branch| branch.generations);
    body.0.extend(branches.iter().flat_map(|branch| branch.oldest_time.to_le_bytes()));
}

fn decode_branches(fields: &mut Fields<'_>, table: &FileTable, height: u8) -> Result<Vec<Branch>> {
    let count = fields.count()?;
    let columns = fields.column(5 * count)?;
    let branch = |i: usize| {
        let [newest, file, offset, length, generations] =
            std::array::from_fn(|column| columns[column * count + i]);
        let node = table.refer(file, offset, length)?;
        let oldest_time = u64::from_le_bytes(fields.array()?);
        Ok(Branch { height, newest, node, generations, oldest_time })
    };
    (0..count).map(branch).collect()
}

fn decode_children(bytes: &[u8], parent: &Branch) -> Result<Vec<Branch>> {
    let body = unwrap(bytes, VERSIONS_MAGIC)?;
    let mut fields = Fields::new(&body);
    let [_, height] = fields.array()?;
    ensure!(height == parent.height, "has a node of versions at the wrong height");
    let table = fields.file_table(&parent.node.file[..parent.node.base])?;
    decode_branches(&mut fields, &table, height - 1)
}
