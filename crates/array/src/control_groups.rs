//! The limits that Linux's control groups put on this process, in either version of them.

use std::fs;
use std::path::{Path, PathBuf};

const MOUNT: &str = "/sys/fs/cgroup";

/// The functions of this module take this as an argument, so that tests can supply the files.
pub(crate) fn read_file(path: &Path) -> Option<String> {
    fs::read_to_string(path).ok()
}

/// The number on the line that starts with `name`.
pub(crate) fn field(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    value.trim_end_matches("kB").trim().parse().ok()
}

#[derive(Clone, Copy)]
enum Version {
    One,
    Two,
}

/// The folders of this process's groups for a controller, and those of their ancestors.
fn folders(controller: &str, read: impl Fn(&Path) -> Option<String>) -> Vec<(Version, PathBuf)> {
    let mut found = Vec::new();
    for line in read("/proc/self/cgroup".as_ref()).unwrap_or_default().lines() {
        let (version, mount, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (Version::Two, PathBuf::from(MOUNT), group),
            [_, names, group] if names.split(',').any(|name| name == controller) => {
                (Version::One, Path::new(MOUNT).join(controller), group)
            }
            _ => continue,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        found.extend(groups.map(|group| (version, mount.join(group))));
    }
    found
}

/// Where one version has its figures on memory.
struct MemoryFiles {
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` for the pages of files, which the kernel can take back.
    cached: [&'static str; 2],
}

const VERSION_1: MemoryFiles = MemoryFiles {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cached: ["total_inactive_file ", "total_active_file "],
};
const VERSION_2: MemoryFiles = MemoryFiles {
    limit: "memory.max",
    usage: "memory.current",
    cached: ["inactive_file ", "active_file "],
};

pub(crate) struct MemoryLimit {
    pub folder: PathBuf,
    pub limit: u64,
    files: &'static MemoryFiles,
}

impl MemoryLimit {
    /// The bytes that the group has left. Cached files count as free.
    pub fn left(&self, read: impl Fn(&Path) -> Option<String>) -> u64 {
        let Self { folder, limit, files } = self;
        let usage = read(&folder.join(files.usage)).and_then(|text| text.trim().parse().ok());
        let statistics = read(&folder.join("memory.stat")).unwrap_or_default();
        let cached = files.cached.iter().filter_map(|name| field(&statistics, name)).sum();
        limit.saturating_sub(usage.unwrap_or(0u64).saturating_sub(cached))
    }
}

pub(crate) fn memory_limits(read: impl Fn(&Path) -> Option<String>) -> Vec<MemoryLimit> {
    let limit_of = |(version, folder): (Version, PathBuf)| {
        let files = match version {
            Version::One => &VERSION_1,
            Version::Two => &VERSION_2,
        };
        let limit = read(&folder.join(files.limit))?.trim().parse().ok()?;
        Some(MemoryLimit { folder, limit, files })
    };
    folders("memory", &read).into_iter().filter_map(limit_of).collect()
}

/// A quota of CPU time.
pub(crate) struct CpuLimit {
    pub folder: PathBuf,
    pub cores: f64,
}

pub(crate) fn cpu_limits(read: impl Fn(&Path) -> Option<String>) -> Vec<CpuLimit> {
    // Where there is no quota, it reads `max` or -1.
    let number = |text: &str| text.trim().parse::<u64>().ok().filter(|&n| n > 0);
    let limit_of = |(version, folder): (Version, PathBuf)| {
        let (quota, period) = match version {
            Version::One => (
                number(&read(&folder.join("cpu.cfs_quota_us"))?)?,
                number(&read(&folder.join("cpu.cfs_period_us"))?)?,
            ),
            Version::Two => {
                let text = read(&folder.join("cpu.max"))?;
                let (quota, period) = text.split_once(' ')?;
                (number(quota)?, number(period)?)
            }
        };
        Some(CpuLimit { folder, cores: quota as f64 / period as f64 })
    };
    folders("cpu", &read).into_iter().filter_map(limit_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_are_found_in_both_versions_and_in_ancestors() {
        let quotas = |groups: &'static str| {
            let read = |path: &Path| {
                Some(String::from(match path.to_str()? {
                    "/proc/self/cgroup" => groups,
                    "/sys/fs/cgroup/job/task/cpu.max" => "max 100000\n",
                    "/sys/fs/cgroup/job/cpu.max" => "250000 100000\n",
                    "/sys/fs/cgroup/cpu/box/cpu.cfs_quota_us" => "400000\n",
                    "/sys/fs/cgroup/cpu/box/cpu.cfs_period_us" => "50000\n",
                    "/sys/fs/cgroup/cpu/cpu.cfs_quota_us" => "-1\n",
                    "/sys/fs/cgroup/cpu/cpu.cfs_period_us" => "100000\n",
                    _ => return None,
                }))
            };
            Vec::from_iter(cpu_limits(read).iter().map(|limit| limit.cores))
        };
        assert_eq!(quotas("0::/job/task\n"), [2.5]);
        assert_eq!(quotas("4:cpuset:/job\n3:cpu,cpuacct:/box\n"), [8.0]);
        assert_eq!(quotas("0::/\n"), []);
    }
}
