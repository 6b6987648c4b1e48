//! The operations that change checkpoints, each with the states that it may pass through.

use std::path::Path;
use std::sync::Arc;

use shardkeep::engine::array::View;
use shardkeep::engine::format::zarr::{Version, document};
use shardkeep::engine::{
    Budget, Export, Inventory, Location, Monitor, Placement, Transfer, ZarrArray, ZarrPiece,
    ZarrPlace, delete,
};
use shardkeep::{
    Array, Casting, Compression, ConvertOptions, DType, Error, Format, LoadOptions, Region, Result,
    SaveOptions, Tree,
};

/// Long enough for direct I/O.
const FROZEN: usize = 140_000;
const FILE: &str = "run/model.safetensors";

/// For each path, the generation of the checkpoint that is there.
pub type State = &'static [Option<u8>];
/// It is given the folder to work in, and a checkpoint of each generation elsewhere.
type Action = fn(&Path, &Path) -> Result<()>;

pub struct Scenario {
    pub name: &'static str,
    pub paths: &'static [&'static str],
    /// From the first to the last.
    pub states: &'static [State],
    pub prepare: Action,
    pub act: Action,
}

fn contents(generation: u8) -> [(&'static str, Vec<u8>); 2] {
    let pattern = Vec::from_iter(0..251).repeat(FROZEN / 251);
    [("frozen", pattern), ("w", vec![generation, 1, 2, 3, 4])]
}

pub fn save(path: &Path, generation: u8, base: Option<&Path>) -> Result<()> {
    let array = |(name, bytes): (_, Vec<u8>)| {
        (name, Tree::Array(Array::new(DType::UInt8, &[bytes.len()], bytes).unwrap()))
    };
    let mut options = SaveOptions::default();
    options.overwrite = matches!(self::generation(path), Ok(Some(_)));
    (options.compression, options.base) = (Compression::None, base.map(Path::to_owned));
    shardkeep::save(path, &Tree::dict(contents(generation).map(array)), &options).map(drop)
}

/// The generation that loads from `path`, or `None` if no checkpoint is there. Wrong values panic.
pub fn generation(path: &Path) -> Result<Option<u8>> {
    let loaded = match shardkeep::load(path, &LoadOptions::default()) {
        Err(Error::NotFound(_)) => return Ok(None),
        result => result?,
    };
    let leaf = |name| loaded.get(name).and_then(Tree::as_array).and_then(Array::bytes).unwrap();
    assert!(contents(leaf("w")[0]).iter().all(|(name, bytes)| leaf(name) == bytes));
    Ok(Some(leaf("w")[0]))
}

fn convert(
    source: &Path,
    target: &Path,
    to: Format,
    in_shards: bool,
    overwrite: bool,
) -> Result<()> {
    let mut options = ConvertOptions::default();
    (options.to, options.overwrite) = (to, overwrite);
    options.max_shard_size = in_shards.then_some(1000);
    shardkeep::convert(source, target, &options).map(drop)
}

/// Generation `G` as safetensors, in one file or in several.
fn export<const G: u8, const IN_SHARDS: bool>(root: &Path, sources: &Path) -> Result<()> {
    convert(
        &sources.join(G.to_string()),
        &root.join("run/1"),
        Format::Safetensors,
        IN_SHARDS,
        G > 1,
    )
}

fn export_file<const G: u8>(root: &Path, sources: &Path) -> Result<()> {
    convert(&sources.join(G.to_string()), &root.join(FILE), Format::Safetensors, false, G > 1)
}

/// Generation `G` as zarr arrays, each in a folder or all in one OCDBT database.
fn write_zarr<const G: u8, const IN_DATABASE: bool>(root: &Path, _: &Path) -> Result<()> {
    let (mut arrays, mut pieces) = (Vec::new(), Vec::new());
    let folder = Location::new(root.join("run/1"), &Vec::new())?;
    for (name, bytes) in contents(G) {
        let shape = [bytes.len()];
        let place = if IN_DATABASE {
            ZarrPlace { location: folder.clone(), prefix: Some(format!("{name}/")) }
        } else {
            ZarrPlace { location: folder.join(name), prefix: None }
        };
        let view = View::contiguous(Region::whole(&shape), DType::UInt8);
        pieces.push(ZarrPiece { array: arrays.len(), view, bytes: Arc::new(bytes) });
        arrays.push(ZarrArray {
            place,
            config: "{}".into(),
            version: Version::V3,
            document: document(Version::V3, &shape, &shape, DType::UInt8, false),
            dtype: DType::UInt8,
            casting: Casting::Checked,
            with_document: true,
        });
    }
    let export = Export::begin(
        arrays,
        shardkeep::engine::Writers::Together,
        Budget::new(None)?,
        &Arc::default(),
    )?;
    export.write(pieces).and_then(|()| export.commit())
}

/// Generation 1 as the tier service copies it.
fn copy_folder(root: &Path, sources: &Path) -> Result<()> {
    let store = |path| Location::new(path, &Vec::new())?.folder();
    let (from, to) = (store(sources.join("1"))?, store(root.join("run/1"))?);
    Transfer { from: &from, to: &to, monitor: &Monitor::default() }.copy(&Inventory::list(&from)?)
}

fn first_step(root: &Path, _: &Path) -> Result<()> {
    save(&root.join("run/1"), 1, None)
}

const fn creation(name: &'static str, act: Action) -> Scenario {
    Scenario {
        name,
        paths: &["run/1"],
        states: &[&[None], &[Some(1)]],
        prepare: |_, _| Ok(()),
        act,
    }
}

const fn replacement(name: &'static str, prepare: Action, act: Action) -> Scenario {
    Scenario { name, paths: &["run/1"], states: &[&[Some(1)], &[Some(2)]], prepare, act }
}

pub const SAVE: Scenario = creation("save", first_step);
pub const OVERWRITE: Scenario =
    replacement("overwrite", first_step, |root, _| save(&root.join("run/1"), 2, None));

pub const SCENARIOS: [Scenario; 12] = [
    SAVE,
    OVERWRITE,
    replacement("incremental overwrite", first_step, |root, _| {
        save(&root.join("run/1"), 2, Some(&root.join("run/1")))
    }),
    Scenario {
        name: "incremental step, and deletion of its base",
        paths: &["run/1", "run/2"],
        states: &[&[Some(1), None], &[Some(1), Some(2)], &[None, Some(2)]],
        prepare: first_step,
        act: |root, _| {
            save(&root.join("run/2"), 2, Some(&root.join("run/1")))?;
            delete(&Location::new(root.join("run/1"), &Vec::new())?.folder()?)
        },
    },
    creation("conversion", |root, sources| {
        convert(&sources.join("1"), &root.join("run/1"), Format::Shardkeep, false, false)
    }),
    creation("conversion to Orbax", |root, sources| {
        convert(&sources.join("1"), &root.join("run/1"), Format::Orbax, false, false)
    }),
    creation("conversion to shards", export::<1, true>),
    Scenario { paths: &[FILE], ..creation("conversion to a file", export_file::<1>) },
    Scenario {
        paths: &[FILE],
        ..replacement("file over file", export_file::<1>, export_file::<2>)
    },
    replacement("shards over shards", export::<1, true>, export::<2, true>),
    replacement("shards over one", export::<1, false>, export::<2, true>),
    replacement("one over shards", export::<1, true>, export::<2, false>),
];

/// Writers whose files appear one by one.
pub const WRITERS: [Scenario; 4] = [
    creation("zarr folders", write_zarr::<1, false>),
    replacement("zarr over zarr", write_zarr::<1, false>, write_zarr::<2, false>),
    creation("OCDBT", write_zarr::<1, true>),
    creation("copy of a folder", copy_folder),
];

/// Generation `G` as the item of a step in Orbax's format.
fn save_as_orbax<const G: u8>(root: &Path, _: &Path) -> Result<()> {
    let placement = Placement::of(&Location::new(root.join("run/1"), &Vec::new())?)?;
    crate::orbax::save(placement, &contents(G), G > 1)
}

pub const ORBAX_SAVES: [Scenario; 2] = [
    Scenario { paths: &["run/1/state"], ..creation("Orbax save", save_as_orbax::<1>) },
    Scenario {
        paths: &["run/1/state"],
        ..replacement("forced Orbax save", save_as_orbax::<1>, save_as_orbax::<2>)
    },
];
