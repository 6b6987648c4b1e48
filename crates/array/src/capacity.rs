//! How much memory this process can fill. Linux lets a process allocate more than that, and kills
//! it when it touches the pages.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// A request for fewer bytes than this is not checked.
const SURELY_THERE: usize = 256 << 20;

/// Fails if this process could not fill `bytes` more, even with the machine or its container to
/// itself. Where the system does not say, it succeeds.
pub fn ensure_capacity(bytes: usize) -> io::Result<()> {
    let read = |path: &Path| fs::read_to_string(path).ok();
    match (bytes > SURELY_THERE).then(|| capacity(read)).flatten() {
        Some(most) if bytes as u64 > most => Err(io::Error::new(
            ErrorKind::OutOfMemory,
            format!(
                "the arrays take {bytes} bytes, and this process can have at most {most} more. \
                 Select fewer leaves, or shard them over more hosts."
            ),
        )),
        _ => Ok(()),
    }
}

/// The bytes that this process can fill now without swapping: the least that the machine and each
/// of its control groups have left. Cached files count as free. `None` if the system does not say.
pub fn free_memory() -> Option<u64> {
    free(|path| fs::read_to_string(path).ok())
}

fn capacity(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let field = |file: &str, name: &str| kib_field(&read(file.as_ref())?, name);
    let limits = limited_groups(&read).into_iter().map(|group| group.limit);
    let memory = limits.fold(field("/proc/meminfo", "MemTotal:")?, u64::min);
    let swap = field("/proc/meminfo", "SwapTotal:").unwrap_or(0);
    Some((memory + swap).saturating_sub(field("/proc/self/status", "RssAnon:").unwrap_or(0)))
}

fn free(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let left = |Group { folder, files, limit }: Group| {
        let usage = read(&folder.join(files.usage)).and_then(|text| text.trim().parse().ok());
        let statistics = read(&folder.join("memory.stat")).unwrap_or_default();
        let cached = files.cached.iter().filter_map(|name| field(&statistics, name)).sum();
        limit.saturating_sub(usage.unwrap_or(0u64).saturating_sub(cached))
    };
    let machine = kib_field(&read("/proc/meminfo".as_ref())?, "MemAvailable:")?;
    Some(limited_groups(&read).into_iter().map(left).fold(machine, u64::min))
}

fn field(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    value.trim_end_matches("kB").trim().parse().ok()
}

fn kib_field(text: &str, name: &str) -> Option<u64> {
    field(text, name).map(|kib| kib << 10)
}

/// Where one version of control groups has its figures.
struct GroupFiles {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` for the pages of files, which the kernel can take back.
    cached: [&'static str; 2],
}

const VERSION_1: GroupFiles = GroupFiles {
    mount: "/sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cached: ["total_inactive_file ", "total_active_file "],
};
const VERSION_2: GroupFiles = GroupFiles {
    mount: "/sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    cached: ["inactive_file ", "active_file "],
};

struct Group {
    folder: PathBuf,
    files: &'static GroupFiles,
    limit: u64,
}

/// Those of this process's control groups, and of their ancestors, that limit its memory.
fn limited_groups(read: impl Fn(&Path) -> Option<String>) -> Vec<Group> {
    let mut found = Vec::new();
    for line in read("/proc/self/cgroup".as_ref()).unwrap_or_default().lines() {
        let (files, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (&VERSION_2, group),
            [_, "memory", group] => (&VERSION_1, group),
            _ => continue,
        };
        found.extend(Path::new(group.trim_start_matches('/')).ancestors().filter_map(|group| {
            let folder = Path::new(files.mount).join(group);
            let limit = read(&folder.join(files.limit))?.trim().parse().ok()?;
            Some(Group { folder, files, limit })
        }));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_counts_with_swap_and_less_what_is_in_use() {
        let files = |groups: &'static str| {
            move |path: &Path| {
                Some(String::from(match path.to_str()? {
                    "/proc/meminfo" => "MemTotal:  100 kB\nMemFree: 1 kB\nSwapTotal: 10 kB\n",
                    "/proc/self/status" => "Name: x\nRssAnon:\t   4 kB\n",
                    "/proc/self/cgroup" => groups,
                    "/sys/fs/cgroup/job/task/memory.max" => "max\n",
                    "/sys/fs/cgroup/job/memory.max" => "51200\n",
                    "/sys/fs/cgroup/memory/memory.limit_in_bytes" => "20480\n",
                    _ => return None,
                }))
            }
        };
        assert_eq!(capacity(files("0::/\n")), Some(106 << 10));
        assert_eq!(capacity(files("0::/job/task\n")), Some(56 << 10));
        assert_eq!(capacity(files("3:cpu:/job\n2:memory:/box\n")), Some(26 << 10));
        assert_eq!(capacity(|_| None), None);
    }

    #[test]
    fn free_memory_is_the_least_that_is_left_once_cached_files_are_dropped() {
        let files = |groups: &'static str| {
            move |path: &Path| {
                Some(String::from(match path.to_str()? {
                    "/proc/meminfo" => "MemFree: 1 kB\nMemAvailable:  80 kB\n",
                    "/proc/self/cgroup" => groups,
                    "/sys/fs/cgroup/job/memory.max" => "50000\n",
                    "/sys/fs/cgroup/job/memory.current" => "45000\n",
                    "/sys/fs/cgroup/job/memory.stat" => {
                        "shmem 9\ninactive_file 300\nactive_file 20\n"
                    }
                    "/sys/fs/cgroup/memory/memory.limit_in_bytes" => "20000\n",
                    "/sys/fs/cgroup/memory/memory.usage_in_bytes" => "21000\n",
                    "/sys/fs/cgroup/memory/memory.stat" => "total_inactive_file 4000\n",
                    _ => return None,
                }))
            }
        };
        assert_eq!(free(files("0::/\n")), Some(80 << 10));
        assert_eq!(free(files("0::/job/task\n")), Some(5320));
        assert_eq!(free(files("2:memory:/box\n")), Some(3000));
        assert_eq!(free(|_| None), None);
    }
}
