//! How much memory this process can fill. Linux lets a process allocate more than that, and kills
//! it when it touches the pages.

use std::io::{self, ErrorKind};
use std::path::Path;

use crate::control_groups::{field, memory_limits, read_file};

/// A request for fewer bytes than this is not checked.
const SURELY_THERE: usize = 256 << 20;

/// Fails if this process could not fill `bytes` more, even with the machine or its container to
/// itself. Where the system does not say, it succeeds.
pub fn ensure_capacity(bytes: usize) -> io::Result<()> {
    match (bytes > SURELY_THERE).then(|| capacity(read_file)).flatten() {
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
    free(read_file)
}

fn capacity(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let field = |file: &str, name: &str| kib_field(&read(file.as_ref())?, name);
    let limits = memory_limits(&read).into_iter().map(|group| group.limit);
    let memory = limits.fold(field("/proc/meminfo", "MemTotal:")?, u64::min);
    let swap = field("/proc/meminfo", "SwapTotal:").unwrap_or(0);
    Some((memory + swap).saturating_sub(field("/proc/self/status", "RssAnon:").unwrap_or(0)))
}

fn free(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let machine = free_in_machine(&read)?;
    Some(memory_limits(&read).iter().map(|group| group.left(&read)).fold(machine, u64::min))
}

pub(crate) fn free_in_machine(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    kib_field(&read("/proc/meminfo".as_ref())?, "MemAvailable:")
}

fn kib_field(text: &str, name: &str) -> Option<u64> {
    field(text, name).map(|kib| kib << 10)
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
