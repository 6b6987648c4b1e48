//! Orbax's format as the target of a conversion: a folder that is one tree, or a step around it.

use std::sync::Arc;

use shardkeep_array::View;
use shardkeep_format::orbax::encode::{EVERYWHERE, StepFields, StoredLeaf, TREE_HANDLER};
use shardkeep_format::orbax::{BACKUP, COMMIT_MARKER, Checksums, STEP_METADATA, TREE_METADATA};
use shardkeep_format::zarr::Version;
use shardkeep_format::{KeyPath, Role, Tree, printable};

use super::content::Replace;
use super::draft::{Draft, Found, Placement, now};
use super::files::put_files;
use super::outline::{Content, Outline, OutputArray};
use crate::error::Hint;
use crate::folder::Folder;
use crate::formats::conversion::leaves::{self, Elements, Refusals};
use crate::formats::conversion::{Conversion, ConvertTarget, read_whole};
use crate::formats::native::write::{Compression, tile_shape};
use crate::formats::orbax::step::{has_files, step_number};
use crate::formats::zarr::write::{Export, ZarrPiece};
use crate::read::Format;
use crate::runtime::Location;
use crate::{Error, Result};

/// What Orbax's two managers call a step's only item.
const ONLY_ITEMS: [&str; 2] = ["default", "state"];

pub(crate) fn convert(conversion: &Conversion<'_>, target: ConvertTarget) -> Result<u64> {
    let mut refusals = Refusals::default();
    let outline = Outline::of(&conversion.tree, &mut refusals, &|leaf| content(conversion, leaf))?;
    if conversion.tree.children().is_empty() {
        refusals.leaf(KeyPath(&[]), "a tree without keys");
    }
    let notes = StepFields {
        handlers: format!("\"{TREE_HANDLER}\""),
        metadata: refusals.json("metadata", &conversion.notes.metadata),
        metrics: refusals.json("metrics", &conversion.metrics()),
    };
    refusals.check(Format::Orbax)?;
    let (mut draft, item) = match new_step(&target.location, &notes)? {
        Some((draft, item)) => (draft, Some(item)),
        None => (draft_of_tree(conversion, &target, notes.clone())?, None),
    };
    let top = draft.folder().clone();
    let mut write = |folder: &Folder| {
        let export = write_arrays(conversion, &outline, &target.location, folder)?;
        draft.open()?;
        export.commit()?;
        outline.write_description(folder, Version::V3, "null")
    };
    let written = match item {
        Some(item) => write_item(&top.child(&item), &notes, write).map(|()| Checksums::default()),
        None => write(&top),
    };
    match written {
        Ok(checksums) => draft.commit(checksums, conversion.monitor),
        Err(error) => {
            draft.abort();
            Err(error)
        }
    }
}

/// Has `write` put a tree in `folder`, and makes that a checkpoint by itself, as well as an item.
fn write_item(
    folder: &Folder,
    notes: &StepFields,
    write: impl FnOnce(&Folder) -> Result<Checksums>,
) -> Result<()> {
    let began = now();
    put_files(folder, &[])?;
    let mut checksums = write(folder)?;
    let step = notes.encode(began, Some(now()));
    checksums.add(STEP_METADATA, &step);
    put_files(folder, &[(STEP_METADATA.into(), step), (COMMIT_MARKER.into(), checksums.encode())])
}

/// If `target` is the only item of a step that is not there yet, as `run/100/default` is: a draft of
/// that step, and the item's name.
fn new_step(target: &Location, notes: &StepFields) -> Result<Option<(Draft, String)>> {
    let Some((step, item)) = target.split() else { return Ok(None) };
    let is_step = step.split().is_some_and(|(_, name)| step_number(&name).is_some());
    if !is_step || !ONLY_ITEMS.contains(&&item[..]) {
        return Ok(None);
    }
    let is_there = match step.local() {
        Some(path) => path.exists(),
        None => has_files(&*step.folder()?, "")?,
    };
    if is_there {
        return Ok(None);
    }
    let notes =
        StepFields { handlers: format!("{{\"{item}\": {}}}", notes.handlers), ..notes.clone() };
    Ok(Draft::begin(&Placement::of(&step)?, notes, Replace::Nothing)?.map(|draft| (draft, item)))
}

/// A draft of a folder that is one tree. With `overwrite` it replaces a checkpoint of this format.
fn draft_of_tree(
    conversion: &Conversion<'_>,
    target: &ConvertTarget,
    notes: StepFields,
) -> Result<Draft> {
    let folder = target.folder.clone();
    if !conversion.options.overwrite || !is_orbaxs(&folder.names()?) {
        return Draft::in_folder(folder, notes, admit);
    }
    let placement = match folder.is_bucket() {
        true => Placement::InPlace(folder),
        false => Placement::of(&target.location)?,
    };
    Draft::begin(&placement, notes, Replace::Checkpoint)?.ok_or(Error::Cancelled)
}

fn is_orbaxs(names: &[String]) -> bool {
    names.iter().any(|name| [TREE_METADATA, STEP_METADATA, BACKUP].contains(&name.as_str()))
}

fn admit(store: &Folder, names: Vec<String>) -> Result<Found> {
    if is_orbaxs(&names) {
        let error = Error::already_exists(format!("{store} is already a checkpoint."));
        return Err(error.with_hint(Hint::Overwrite));
    }
    for name in &names {
        let is_emptied = !store.capabilities().has_exact_listings
            && (name.is_empty()
                || (store.open_if_there(name)?.is_none() && !has_files(store, name)?));
        if !is_emptied {
            let name = printable(name);
            return Err(Error::already_exists(format!(
                "{store} is not empty: it has {name}. Choose another folder."
            )));
        }
    }
    Ok(Found::default())
}

fn content(conversion: &Conversion<'_>, leaf: &Tree<usize>) -> Result<Content<Elements>> {
    let Some((info, source)) = leaves::as_array(conversion, leaf) else {
        return Ok(Content::Refused(leaves::kind(leaf).into()));
    };
    let chunks = tile_shape(info.shape.clone(), info.dtype.size());
    let stored = match (&info.role, &source) {
        (Role::Text, &Elements::Stored(array)) => {
            let text = String::from_utf8(read_whole(conversion.source, array)?);
            let refused = |_| Content::Refused("a string that is not Unicode".into());
            return Ok(text.map_or_else(refused, Content::Text));
        }
        (_, Elements::Given(_)) => StoredLeaf::Number,
        (Role::PrngKey(implementation), _) => StoredLeaf::OnDevices {
            sharding: Some(EVERYWHERE.into()),
            shard: info.shape.to_vec(),
            chunks: chunks.to_vec(),
            key_implementation: Some(implementation.clone()),
        },
        _ => StoredLeaf::Array,
    };
    Ok(Content::Array(OutputArray { given_dtype: info.dtype, info, chunks, source }, stored))
}

/// Writes the chunks, and leaves it to the caller to commit them.
fn write_arrays(
    conversion: &Conversion<'_>,
    outline: &Outline<Elements>,
    location: &Location,
    folder: &Folder,
) -> Result<Export> {
    let arrays = outline.zarr_arrays(
        location,
        Version::V3,
        conversion.options.compression != Compression::None,
    );
    let open = |_: &_| Ok(folder.clone());
    let export = Export::begin_in(arrays, open, conversion.memory.quarter, &Arc::default())?;
    let mut parts = Vec::new();
    let mut numbers = Vec::new();
    for (array, (_, OutputArray { info, chunks, source, .. })) in outline.arrays.iter().enumerate()
    {
        match source {
            Elements::Given(bytes) => numbers.push(ZarrPiece {
                array,
                view: View::contiguous(info.region(), info.dtype),
                bytes: Arc::new(bytes.clone()),
            }),
            Elements::Stored(stored) => {
                let starts = |(&n, &chunk): (&usize, &usize)| (0..n).step_by(chunk).collect();
                let edges: Vec<_> = info.shape.iter().zip(chunks).map(starts).collect();
                parts.extend(conversion.parts(array, *stored, Some(&edges)));
            }
        }
    }
    parts.sort_by_key(|part| conversion.source.read_order(part.arrays[0].array));
    conversion.stream(&parts, |batch| {
        let pieces = batch.into_iter().map(|(part, [bytes])| ZarrPiece {
            array: part.leaf,
            view: View::contiguous(part.region.clone(), part.arrays[0].dtype),
            bytes: Arc::new(bytes),
        });
        export.write(pieces.collect())
    })?;
    export.write(numbers)?;
    Ok(export)
}
