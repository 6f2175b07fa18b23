//! Whether work will fit, asked before it starts: on the filesystem that it writes to, and under
//! the memory limit that this process really has.

use std::fs;
use std::path::Path;

use bytesize::ByteSize;

use crate::{Error, ErrorExt, Result};

/// Fails unless `bytes` are free where `folder` is mounted. `hint` says how to write elsewhere.
pub fn check_disk(folder: &Path, bytes: u64, hint: &str) -> Result<()> {
    // Some network filesystems report no size at all.
    let known = rustix::fs::statvfs(folder).ok().filter(|stats| stats.f_blocks > 0);
    match known.map(|stats| stats.f_bavail.saturating_mul(stats.f_frsize)) {
        Some(free) if free < bytes => Err(Error::file(
            folder,
            format!("has {} free, and {} are needed", ByteSize(free), ByteSize(bytes)),
            hint,
        )),
        _ => Ok(()),
    }
}

/// Fails if `work`, which needs at least `bytes` of its own, cannot have them.
pub fn check_memory(work: &str, bytes: u64, hint: &str) -> Result<()> {
    use rustix::process::{Resource, getrlimit};
    let own = [Resource::As, Resource::Data]
        .map(|kind| getrlimit(kind).current.map(|limit| (limit, "ulimit")));
    let root = Path::new("/");
    let system = [
        cgroup_limit(root).map(|limit| (limit, "the cgroup")),
        installed(root).map(|limit| (limit, "this machine")),
    ];
    match own.into_iter().chain(system).flatten().min() {
        Some((limit, owner)) if limit < bytes => Err(Error::Memory {
            problem: format!(
                "{work} needs at least {} of memory, and {owner} allows {}",
                ByteSize(bytes),
                ByteSize(limit)
            ),
            hint: hint.into(),
        }),
        _ => Ok(()),
    }
}

/// Memory and swap.
fn installed(root: &Path) -> Option<u64> {
    let info = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let kib = |key| {
        info.lines().find_map(|line| {
            line.strip_prefix(key)?.trim_end_matches("kB").trim().parse::<u64>().ok()
        })
    };
    Some((kib("MemTotal:")? + kib("SwapTotal:").unwrap_or(0)) << 10)
}

/// The least limit of this process's cgroup and those above it, in version 1 or 2. A container sees
/// its own cgroup at the top of the mount, which is then the only one of these folders to exist.
fn cgroup_limit(root: &Path) -> Option<u64> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let of_line = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let limit = |group: &Path| {
            fs::read_to_string(root.join(mount).join(group).join(file)).ok()?.trim().parse().ok()
        };
        Path::new(group).ancestors().filter_map(limit).min()
    };
    memberships.lines().filter_map(of_line).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(membership: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let own = files.iter().map(|(name, text)| (format!("sys/fs/cgroup/{name}"), *text));
        for (name, text) in own.chain([("proc/self/cgroup".into(), membership)]) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        cgroup_limit(root.path())
    }

    #[test]
    fn the_tightest_cgroup_on_the_way_up_applies() {
        let nested =
            [("a/memory.max", "700\n"), ("a/b/memory.max", "max\n"), ("c/memory.max", "5\n")];
        assert_eq!(limit("0::/a/b\n", &nested), Some(700));
        assert_eq!(limit("0::/\n", &[("memory.max", "900\n")]), Some(900));
        assert_eq!(limit("0::/\n", &[("memory.max", "max\n")]), None);
        let docker = "5:cpu:/docker/abc\n4:memory:/docker/abc\n0::/\n";
        assert_eq!(limit(docker, &[("memory/memory.limit_in_bytes", "800\n")]), Some(800));
    }

    #[test]
    fn more_than_any_disk_or_memory_holds_is_refused() {
        let folder = std::env::temp_dir();
        assert!(check_disk(&folder, 1, "").is_ok() && check_memory("this", 1, "").is_ok());
        assert!(
            check_disk(&folder, 1 << 62, "")
                .unwrap_err()
                .to_string()
                .contains("4.0 EiB are needed")
        );
        assert!(
            check_memory("this", 1 << 62, "")
                .unwrap_err()
                .to_string()
                .contains("4.0 EiB of memory")
        );
    }
}
