//! The formats that are read and written.
//!
//! Our own is in [`native`]. Each of the others has a module here with an [`Adapter`], and its
//! parser, which does no I/O, in the crate `shardkeep-format`. To add a format, write those two,
//! name it in [`Format`](crate::Format), and list it in [`ADAPTERS`].

mod adapter;
mod builder;
mod catalog;
pub(crate) mod conversion;
pub(crate) mod detect;
mod extent;
mod flax;
pub(crate) mod hugging_face;
mod jax_pytree;
pub(crate) mod native;
mod numpy;
pub(crate) mod ocdbt;
pub(crate) mod orbax;
mod parts;
mod pytorch;
mod random_access;
mod raw;
mod safetensors;
pub(crate) mod signatures;
pub(crate) mod state;
mod t5x;
pub(crate) mod verdict;
pub(crate) mod watch;
pub(crate) mod zarr;

use adapter::Adapter;

use crate::Result;
use crate::commit::claim::flag;
use crate::folder::Folder;

/// In the order in which they are tried. T5X's folders look like early Orbax's, those and JAX's
/// hold zarr arrays, and NumPy's files start as msgpack may. A Hugging Face folder may have one
/// model in several formats, of which the first here is read.
pub(crate) static ADAPTERS: [&dyn Adapter; 10] = [
    &numpy::Equinox,
    &numpy::NumPy,
    &pytorch::File,
    &safetensors::Safetensors,
    &t5x::T5x,
    &flax::Flax,
    &pytorch::HuggingFace,
    &orbax::Orbax,
    &jax_pytree::JaxPytree,
    &zarr::folder::Arrays,
];

/// What conversions that have ended left among `names`, in the order in which to remove it.
pub(crate) fn leftovers(store: &Folder, names: &[String]) -> Result<Vec<String>> {
    let mut found = Vec::new();
    for adapter in ADAPTERS {
        let flag = flag(adapter.format());
        if names.contains(&flag) {
            found.extend(adapter.leftovers(store, names)?);
            found.push(flag);
        }
    }
    Ok(found)
}
