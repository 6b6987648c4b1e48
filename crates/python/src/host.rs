//! The host's cores and memory, and this process's share of them.

use pyo3::prelude::*;
use shardkeep::engine::array::{self, Allotment, GroupId};
use shardkeep::engine::host;

type AllotmentFields = (Vec<usize>, Vec<GroupId>);

#[pyfunction]
pub fn allotment() -> AllotmentFields {
    let Allotment { cpus, groups } = Allotment::of_this_process();
    (cpus, groups)
}

#[pyfunction]
pub fn set_neighbours(others: Vec<AllotmentFields>) {
    host::set_neighbours(
        others.into_iter().map(|(cpus, groups)| Allotment { cpus, groups }).collect(),
    );
}

#[pyfunction]
pub fn share_of_cores() -> usize {
    host::cores()
}

#[pyfunction]
pub fn share_of_memory() -> Option<u64> {
    host::free_memory()
}

#[pyfunction]
pub fn free_memory() -> Option<u64> {
    array::free_memory()
}
