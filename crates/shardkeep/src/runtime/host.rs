//! This process's share of its host. The engine divides the host once it is told who else is there.

use shardkeep_array::{Allotment, share_of_cores, share_of_memory};
use shardkeep_store::sync::{Mutex, ProcessLocal};

/// A forked child is no part of its parent's job, so it starts with none.
static NEIGHBOURS: ProcessLocal<Mutex<Vec<Allotment>>> = ProcessLocal::new();

/// Notes the job's other processes on this host, for all operations that start later.
pub fn set_neighbours(others: Vec<Allotment>) {
    *NEIGHBOURS.get().lock() = others;
}

fn neighbours() -> Vec<Allotment> {
    NEIGHBOURS.get().lock().clone()
}

/// The cores that this process should keep busy.
pub fn cores() -> usize {
    share_of_cores(&neighbours())
}

/// The bytes that this process may fill now, while its neighbours fill as many. `None` if the system
/// does not say.
pub fn free_memory() -> Option<u64> {
    share_of_memory(&neighbours())
}
