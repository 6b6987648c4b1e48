//! `shardkeep._engine`: the engine, for the Python package. `_engine.pyi` describes each item.

mod buffers;
mod convert;
mod dlpack;
mod errors;
mod exit_status;
mod feed;
mod folders;
mod host;
mod hub;
mod live;
mod load;
mod loans;
mod local;
mod location;
mod logging;
mod memory;
mod monitor;
mod orbax_save;
mod records;
mod run;
mod save;
mod trees;
mod watch;
mod zarr;

#[pyo3::pymodule]
mod _engine {
    #[pymodule_export]
    use crate::buffers::{allocate, cast, dtype_names, duplicate};
    #[pymodule_export]
    use crate::convert::{ListedLeaf, command, convert, find_finite, implied_format, list_leaves};
    #[pymodule_export]
    use crate::exit_status::set_failure_at_exit;
    #[pymodule_export]
    use crate::feed::Feed;
    #[pymodule_export]
    use crate::folders::{
        copy_folder, delete_folder, folder_names, read_file, remove_all, total_size,
    };
    #[pymodule_export]
    use crate::host::{allotment, free_memory, set_neighbours, share_of_cores, share_of_memory};
    #[pymodule_export]
    use crate::hub::{is_companion, model_files};
    #[pymodule_export]
    use crate::live::{Publication, Publisher, Subscription};
    #[pymodule_export]
    use crate::load::{Reads, Source, check_patterns, match_globs, respell_mapping};
    #[pymodule_export]
    use crate::local::{
        LocalStep, PeerServer, RunFile, SpreadStep, held_steps, interface_addresses,
        parse_local_name,
    };
    #[pymodule_export]
    use crate::location::resolve;
    #[pymodule_export]
    use crate::monitor::{Monitor, Urgency};
    #[pymodule_export]
    use crate::orbax_save::{
        OrbaxSave, abandoned_orbax_steps, adopt_orbax_step, clean_orbax_run, put_files,
        seal_orbax_step, staged_orbax_name, sync_tree,
    };
    #[pymodule_export]
    use crate::run::{
        Deletion, Hold, Run, add_metrics, delete_step, entry_at, is_taken, new_holder,
        read_side_files, read_step_notes, remove_orbax_step, set_aside, step_name, summarize_steps,
    };
    #[pymodule_export]
    use crate::save::Save;
    #[pymodule_export]
    use crate::trees::{leaf_name, printable, value_from_json, value_to_json};
    #[pymodule_export]
    use crate::watch::{Watch, check_orbax_files, check_orbax_items};
    #[pymodule_export]
    use crate::zarr::{
        Export, open_zarr, parse_zarr_document, stored_zarr_document, zarr_document,
    };

    #[pymodule_export]
    const MAX_DEPTH: usize = shardkeep::engine::format::limits::DEPTH;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// pyo3 makes this type when it meets its first exception, under a lock that a forked child could
    /// inherit as held. No thread of ours exists yet.
    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) {
        module.py().get_type::<pyo3::panic::PanicException>();
    }
}
