//! Conversion, the listing of leaves, and the command.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use shardkeep::engine::{self, ConvertTarget, convert_to, format};
use shardkeep::{Compression, ConvertOptions, Format};

use crate::buffers::{CastingName, DTypeName};
use crate::errors::raise;
use crate::load::{Source, View};
use crate::location::Location;
use crate::memory::TreeInMemory;
use crate::monitor::{Monitor, interruptible};
use crate::records::{class, record};
use crate::trees::{Entry, to_tree};

record! {
    struct ModelFiles {
        template: Option<PathBuf>,
        storage_options: Vec<(String, String)>,
        peft: Option<String>,
    }
}

record! {
    struct Conversion<'py> {
        to: String,
        view: View,
        dtype: Option<DTypeName>,
        casting: CastingName,
        metadata: Option<Vec<Entry<'py>>>,
        overwrite: bool,
        compression: String,
        max_shard_size: Option<u64>,
        memory_limit: Option<usize>,
        model: ModelFiles,
    }
}

#[pyfunction]
pub fn convert<'py>(
    py: Python<'py>,
    source: &Bound<'py, PyAny>,
    target: Location,
    given: Conversion<'_>,
    monitor: &Monitor,
) -> PyResult<Bound<'py, PyAny>> {
    let mut options = ConvertOptions::default();
    options.to = given.to.parse().map_err(raise)?;
    options.mapping = given.view.mapping()?;
    options.at = given.view.at;
    options.select = given.view.select;
    options.rename = given.view.rename;
    options.dtype = given.dtype.map(|dtype| dtype.0);
    options.casting = given.casting.0;
    options.metadata =
        given.metadata.as_deref().map(to_tree).transpose()?.map(|tree| tree.map(&mut |_| ()));
    options.overwrite = given.overwrite;
    options.compression = Compression::from_name(&given.compression);
    options.max_shard_size = given.max_shard_size;
    options.memory_limit = given.memory_limit;
    options.template = given.model.template;
    options.storage_options = given.model.storage_options;
    options.peft = given.model.peft;
    let run = |source: &engine::Source| {
        interruptible(py, &monitor.0, || {
            convert_to(source, ConvertTarget::new(&target.0, options.to)?, &options, &monitor.0)
        })
    };
    let report = match source.cast::<Source>() {
        Ok(opened) => run(&opened.get().0),
        Err(_) => source.extract::<TreeInMemory<'_>>()?.with_source(run),
    }?;
    class(py, "Sizes")?.call1((report.nbytes, report.stored_bytes))
}

#[pyfunction]
pub fn implied_format(target: Location, has_template: bool, has_peft: bool) -> &'static str {
    Format::implied_with(&target.0.to_string(), has_template, has_peft).name()
}

#[pyclass(frozen, get_all, module = "shardkeep._engine")]
pub struct ListedLeaf {
    name: String,
    shape: Vec<usize>,
    kind: &'static str,
    is_numeric_array: bool,
    nbytes: u64,
    sharding: Option<String>,
    nonfinite: Option<u64>,
}

#[pyfunction]
pub fn list_leaves(source: &Source) -> Vec<ListedLeaf> {
    let contents = source.0.contents();
    let mut listed = format::list_leaves(&contents.tree, &contents.arrays);
    listed.retain(|leaf| leaf.node.is_leaf());
    let counts = source.0.nonfinite_counts(&listed);
    let describe = |(leaf, nonfinite): (format::ListedLeaf<'_>, _)| ListedLeaf {
        nonfinite,
        shape: leaf.shape().into(),
        kind: leaf.kind(),
        is_numeric_array: leaf.numbers().is_some(),
        nbytes: leaf.nbytes(),
        sharding: (leaf.numbers())
            .and_then(|(array, _)| Some(source.0.layout(array).sharding?.to_string())),
        name: leaf.name,
    };
    listed.into_iter().zip(counts).map(describe).collect()
}

#[pyfunction]
pub fn find_finite(
    py: Python<'_>,
    source: &Source,
    names: HashSet<String>,
    monitor: &Monitor,
) -> PyResult<Vec<String>> {
    interruptible(py, &monitor.0, || source.0.find_finite(&names, &monitor.0))
}

#[pyfunction]
#[pyo3(signature = (words, startup_folder=None))]
pub fn command(py: Python<'_>, words: Vec<OsString>, startup_folder: Option<PathBuf>) -> u8 {
    py.detach(|| shardkeep_cli::run(words, startup_folder, Some(crate::hub::fetch)))
}
