//! Where devices are on the PCI buses, by their folders in sysfs.

use std::fs;
use std::path::Path;

/// The device's NUMA node. One with no place of its own has -1 there.
pub fn numa_node(device: &Path) -> Option<u32> {
    fs::read_to_string(device.join("numa_node")).ok()?.trim().parse().ok()
}

/// The way from one device to another, shortest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    /// Through PCIe switches alone, in so many steps.
    Switched(u8),
    /// Through the processor of one NUMA node.
    SameNode,
    /// Between processors.
    OtherNode,
}

impl Way {
    /// `None` where sysfs does not say, as in a guest that is shown no bridges.
    pub fn between(one: &Path, other: &Path) -> Option<Self> {
        let [one, other] = [one, other].map(|device| device.canonicalize().ok());
        let (one, other) = (one?, other?);
        let [ours, theirs] = [&one, &other].map(|device| {
            Vec::from_iter(device.iter().skip_while(|part| !part.as_encoded_bytes().starts_with(b"pci")))
        });
        // The host bridge comes first, and then a port of the processor's.
        if ours.len() <= 2 || theirs.len() <= 2 {
            return None;
        }
        Some(match ours.iter().zip(&theirs).take_while(|(one, other)| one == other).count() {
            shared @ 2.. => Self::Switched((ours.len() + theirs.len() - 2 * shared).min(15) as u8),
            _ if numa_node(&one) == numa_node(&other) => Self::SameNode,
            _ => Self::OtherNode,
        })
    }

    /// A number that orders ways as they are ordered.
    pub fn length(self) -> u8 {
        match self {
            Self::Switched(steps) => steps,
            Self::SameNode => 16,
            Self::OtherNode => 32,
        }
    }
}

#[test]
fn way_is_read_from_the_tree_of_buses() {
    let sysfs = tempfile::tempdir().unwrap();
    let device = |place: &str, node: &str| {
        let folder = sysfs.path().join(place);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("numa_node"), node).unwrap();
        folder
    };
    let link = sysfs.path().join("link");
    std::os::unix::fs::symlink(device("pci0/port/switch/a/gpu", "0"), &link).unwrap();
    let others = [
        ("pci0/port/switch/b/near", "0"),
        ("pci0/other/card", "0"),
        ("pci1/port/card", "1"),
        ("pci0/flat", "0"),
    ];
    let ways = others.map(|(place, node)| Way::between(&link, &device(place, node)));
    assert_eq!(ways, [Some(Way::Switched(4)), Some(Way::SameNode), Some(Way::OtherNode), None]);
    assert_eq!(Way::between(&link, &sysfs.path().join("absent")), None);
}
