//! Refuses memory that the machine would promise, and then kill the process for using.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

/// Less than this is not worth asking the system about.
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

fn capacity(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let field = |file: &str, name: &str| {
        let text = read(file.as_ref())?;
        let value = text.lines().find_map(|line| line.strip_prefix(name))?;
        value.trim_end_matches("kB").trim().parse::<u64>().ok().map(|kib| kib << 10)
    };
    let mut memory = field("/proc/meminfo", "MemTotal:")?;
    for line in read("/proc/self/cgroup".as_ref()).unwrap_or_default().lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        let limits = groups.filter_map(|group| read(&Path::new(mount).join(group).join(file)));
        memory = limits.filter_map(|text| text.trim().parse().ok()).fold(memory, u64::min);
    }
    let swap = field("/proc/meminfo", "SwapTotal:").unwrap_or(0);
    Some((memory + swap).saturating_sub(field("/proc/self/status", "RssAnon:").unwrap_or(0)))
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
}
