//! NUMA nodes, read from sysfs.

use std::path::Path;
use std::{fs, io};

/// A NUMA node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NumaNode {
    /// Its number.
    pub id: u32,
    /// Its CPUs, ascending. A node of memory alone has none.
    pub cpus: Vec<u32>,
    /// Its memory.
    pub memory_bytes: u64,
}

/// Lists the nodes under `sysfs` (normally `/sys`) in order. A kernel without NUMA has none.
///
/// # Errors
/// A node's files cannot be read or understood.
pub fn numa_nodes(sysfs: &Path) -> io::Result<Vec<NumaNode>> {
    let entries = match fs::read_dir(sysfs.join("devices/system/node")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut nodes = Vec::new();
    for entry in entries {
        let folder = entry?.path();
        let id = folder.file_name().and_then(|name| name.to_str()?.strip_prefix("node")?.parse().ok());
        if let Some(id) = id {
            let cpus = read(&folder.join("cpulist"), cpu_list)?;
            nodes.push(NumaNode { id, cpus, memory_bytes: read(&folder.join("meminfo"), total_bytes)? });
        }
    }
    nodes.sort_by_key(|node| node.id);
    Ok(nodes)
}

fn read<T>(file: &Path, parse: fn(&str) -> Option<T>) -> io::Result<T> {
    let named = |kind, what: &str| io::Error::new(kind, format!("{}: {what}", file.display()));
    let text = fs::read_to_string(file).map_err(|error| named(error.kind(), &error.to_string()))?;
    parse(&text).ok_or_else(|| named(io::ErrorKind::InvalidData, "unknown format"))
}

/// Expands a list such as `0-3,8`.
fn cpu_list(text: &str) -> Option<Vec<u32>> {
    let mut cpus = Vec::new();
    for range in text.trim().split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

fn total_bytes(meminfo: &str) -> Option<u64> {
    let kib: u64 = meminfo.split_once("MemTotal:")?.1.split_whitespace().next()?.parse().ok()?;
    kib.checked_mul(1024)
}

/// The node of the processor that this thread is on.
pub fn own_numa_node() -> Option<u32> {
    let cpu = weftline_sys::thread::current_cpu() as u32;
    numa_nodes(Path::new("/sys")).ok()?.iter().find(|node| node.cpus.contains(&cpu)).map(|node| node.id)
}

/// How far apart two nodes are, where a node is 10 from itself.
pub fn numa_distance(sysfs: &Path, from: u32, to: u32) -> Option<u8> {
    // The row has a column for each node that exists, whose numbers may have gaps.
    let column = numa_nodes(sysfs).ok()?.iter().position(|node| node.id == to)?;
    let row = fs::read_to_string(sysfs.join(format!("devices/system/node/node{from}/distance"))).ok()?;
    row.split_whitespace().nth(column)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add_node(sysfs: &Path, id: u32, cpus: &str) {
        let folder = sysfs.join(format!("devices/system/node/node{id}"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("cpulist"), cpus).unwrap();
        fs::write(
            folder.join("meminfo"),
            format!("Node {id} MemTotal:   2048 kB\nNode {id} MemFree: 1 kB\n"),
        )
        .unwrap();
    }

    #[test]
    fn nodes_come_in_numeric_order_with_or_without_cpus() {
        let sysfs = tempfile::tempdir().unwrap();
        assert_eq!(numa_nodes(sysfs.path()).unwrap(), []);
        add_node(sysfs.path(), 10, "\n");
        add_node(sysfs.path(), 2, "0-2,8\n");
        fs::write(sysfs.path().join("devices/system/node/online"), "2,10\n").unwrap();
        let expected = [
            NumaNode { id: 2, cpus: vec![0, 1, 2, 8], memory_bytes: 2 << 20 },
            NumaNode { id: 10, cpus: vec![], memory_bytes: 2 << 20 },
        ];
        assert_eq!(numa_nodes(sysfs.path()).unwrap(), expected);
    }

    #[test]
    fn bad_file_is_named() {
        let sysfs = tempfile::tempdir().unwrap();
        add_node(sysfs.path(), 0, "all");
        assert!(numa_nodes(sysfs.path()).unwrap_err().to_string().ends_with("node0/cpulist: unknown format"));
    }

    #[test]
    fn distance_is_read_across_gaps_in_the_nodes_numbers() {
        let sysfs = tempfile::tempdir().unwrap();
        for (node, row) in [(0, "10 32\n"), (8, "32 10\n")] {
            let folder = sysfs.path().join(format!("devices/system/node/node{node}"));
            fs::create_dir_all(&folder).unwrap();
            for (file, text) in [("distance", row), ("cpulist", ""), ("meminfo", "Node MemTotal: 1 kB")] {
                fs::write(folder.join(file), text).unwrap();
            }
        }
        assert_eq!([0, 8, 1].map(|node| numa_distance(sysfs.path(), 0, node)), [Some(10), Some(32), None]);
    }
}
