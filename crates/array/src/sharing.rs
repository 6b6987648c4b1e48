//! One process's share of a host's cores and memory, given the others that run there.
//!
//! Each core, each quota and each limit on memory is divided among the processes that can use it.
//! So processes that are already pinned apart, or in containers of their own, keep all that they have.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;

use crate::capacity::free_in_machine;
use crate::control_groups::{cpu_limits, memory_limits, read_file};

/// The device and inode of a control group's folder. Unlike its path, they are the same in every
/// container of a host.
pub type GroupId = (u64, u64);

/// What one process may use of its host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allotment {
    /// The numbers of the cores that it may run on, ascending.
    pub cpus: Vec<usize>,
    /// The control groups that limit its CPU time or its memory.
    pub groups: Vec<GroupId>,
}

impl Allotment {
    pub fn of_this_process() -> Self {
        let for_cpu = cpu_limits(read_file).into_iter().map(|limit| limit.folder);
        let for_memory = memory_limits(read_file).into_iter().map(|limit| limit.folder);
        let groups = for_cpu.chain(for_memory).filter_map(|folder| group_id(&folder)).collect();
        Self { cpus: allowed_cpus(), groups }
    }
}

fn group_id(folder: &Path) -> Option<GroupId> {
    folder.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

fn usable_cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn allowed_cpus() -> Vec<usize> {
    #[cfg(target_os = "linux")]
    if let Ok(mask) = rustix::thread::sched_getaffinity(None) {
        return (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect();
    }
    (0..usable_cores()).collect()
}

/// The cores that this process should keep busy beside `others`. It is at least one.
pub fn share_of_cores(others: &[Allotment]) -> usize {
    if others.is_empty() {
        return usable_cores();
    }
    let limits = cpu_limits(read_file).into_iter();
    let quotas: Vec<_> = limits.map(|limit| (group_id(&limit.folder), limit.cores)).collect();
    divide_cores(&allowed_cpus(), &quotas, others).min(usable_cores())
}

/// The free memory that this process may fill while `others` fill theirs. `None` if the system does
/// not say.
pub fn share_of_memory(others: &[Allotment]) -> Option<u64> {
    let limits = memory_limits(read_file).into_iter();
    let left: Vec<_> =
        limits.map(|limit| (group_id(&limit.folder), limit.left(read_file))).collect();
    Some(divide_memory(free_in_machine(read_file)?, &left, others))
}

/// The processes in one of this process's groups, itself included.
fn members(group: Option<GroupId>, others: &[Allotment]) -> usize {
    let is_member = |other: &&Allotment| group.is_some_and(|group| other.groups.contains(&group));
    1 + others.iter().filter(is_member).count()
}

fn divide_cores(cpus: &[usize], quotas: &[(Option<GroupId>, f64)], others: &[Allotment]) -> usize {
    let users =
        |cpu| 1 + others.iter().filter(|other| other.cpus.binary_search(cpu).is_ok()).count();
    let of_cpus = cpus.iter().map(|cpu| 1.0 / users(cpu) as f64).sum();
    let of_quotas = quotas.iter().map(|&(group, cores)| cores / members(group, others) as f64);
    // Rounding up leaves no core idle. The margin is for the error in a sum of fractions.
    ((of_quotas.fold(of_cpus, f64::min) - 1e-6).ceil() as usize).max(1)
}

fn divide_memory(machine: u64, left: &[(Option<GroupId>, u64)], others: &[Allotment]) -> u64 {
    let of_groups = left.iter().map(|&(group, bytes)| bytes / members(group, others) as u64);
    of_groups.fold(machine / (1 + others.len() as u64), u64::min)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    const POD: GroupId = (1, 10);
    const OWN: GroupId = (1, 11);

    fn on(cpus: Range<usize>, groups: &[GroupId]) -> Allotment {
        Allotment { cpus: cpus.collect(), groups: groups.into() }
    }

    #[test]
    fn a_core_is_divided_only_among_those_that_may_run_on_it() {
        let cores = |cpus, others: &[_]| divide_cores(&on(cpus, &[]).cpus, &[], others);
        assert_eq!(cores(0..200, &vec![on(0..200, &[]); 7]), 25);
        assert_eq!(cores(0..192, &vec![on(0..192, &[]); 2]), 64);
        assert_eq!(cores(0..8, &vec![on(0..8, &[]); 2]), 3);
        assert_eq!(cores(0..2, &vec![on(0..2, &[]); 63]), 1);
        let apart: Vec<_> = (1..8).map(|n| on(25 * n..25 * (n + 1), &[])).collect();
        assert_eq!(cores(0..25, &apart), 25);
        let by_socket = [vec![on(0..100, &[]); 3], vec![on(100..200, &[]); 4]].concat();
        assert_eq!(cores(0..100, &by_socket), 25);
    }

    #[test]
    fn a_quota_is_divided_only_among_those_in_its_group() {
        let all = on(0..200, &[]).cpus;
        let others = vec![on(0..200, &[POD]); 3];
        assert_eq!(divide_cores(&all, &[(Some(POD), 40.0)], &others), 10);
        assert_eq!(divide_cores(&all, &[(Some(OWN), 40.0)], &others), 40);
        assert_eq!(divide_cores(&all, &[(Some(OWN), 80.0)], &others), 50);
        assert_eq!(divide_cores(&all, &[(Some(OWN), 8.0), (Some(POD), 40.0)], &others), 8);
    }

    #[test]
    fn memory_is_divided_in_the_machine_and_in_each_shared_group() {
        let others = [on(0..1, &[POD]), on(0..1, &[]), on(0..1, &[])];
        assert_eq!(divide_memory(800, &[], &[]), 800);
        assert_eq!(divide_memory(800, &[], &others), 200);
        assert_eq!(divide_memory(800, &[(Some(OWN), 150)], &others), 150);
        assert_eq!(divide_memory(800, &[(Some(OWN), 150), (Some(POD), 180)], &others), 90);
    }
}
