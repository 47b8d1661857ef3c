//! The rows of the comparison.

use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The links that have peers, and more groups of rows on shm and on tcp.
pub const LINKS: &[&str] =
    &["shm", "tcp", CLEAR_TCP, "udp", PATTERNS, PERFTEST, COLLECTIVES, TORCH, TORCH_TCP, KV, KV_TCP];
/// tcp with `WEFTLINE_ENCRYPTION=off`, as the peers have it. Plain `tcp` has the default, and so is encrypted.
pub const CLEAR_TCP: &str = "tcp-clear";
/// What MPI applications do, on one host.
pub const PATTERNS: &str = "patterns";
/// UCX's own `ucx_perftest` on one host, on UCX and on Weftline.
pub const PERFTEST: &str = "perftest";
/// A group's collectives from C, beside the MPIs', on one host.
pub const COLLECTIVES: &str = "collectives";
/// The back end for PyTorch beside Gloo: on one host, and between two, where Weftline encrypts.
pub const TORCH: &str = "torch";
pub const TORCH_TCP: &str = "torch-tcp";
/// A paged cache from Python, beside NIXL and Mooncake: on one host, and between two with no encryption.
pub const KV: &str = "kv";
pub const KV_TCP: &str = "kv-tcp";
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
const SWEEP: [usize; 13] =
    [1, 8, 64, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB];

/// The rows that have targets of their own.
pub const HEADLINES: [(&str, usize); 5] =
    [("latency", 8), ("rate", 8), ("bandwidth", 64 * KIB), ("bandwidth", MIB), ("bandwidth", 16 * MIB)];

/// Tests of `weftline bench` that no peer runs, with their links.
const ALONE: &[(&str, usize, &[&str])] = &[
    ("list", 4 * KIB, &["shm", CLEAR_TCP]),
    ("overtake", 8, &["shm", CLEAR_TCP]),
    ("idle", 0, &["shm", CLEAR_TCP]),
    ("one-core", 8, &["shm", CLEAR_TCP]),
    ("crowd", 8, &["shm"]),
    ("match-posted", 8, &["shm"]),
    ("match-unexpected", 8, &["shm"]),
];

/// Messages in harder situations, with their links.
const SITUATIONS: &[(&str, usize, &[&str])] = &[
    ("threads", 8, &["shm"]),
    ("traced-latency", 8, &["shm"]),
    ("burst", 8, &["shm", CLEAR_TCP]),
    ("allreduce", 8, &["shm"]),
];

/// Streams and calls, with their links.
const SERVICES: &[(&str, usize, &[&str])] = &[
    ("stream-latency", 8, &["shm", CLEAR_TCP]),
    ("stream-bandwidth", 64 * KIB, &["shm", CLEAR_TCP]),
    ("stream-bandwidth", MIB, &["shm", "tcp", CLEAR_TCP]),
    ("rpc", 32, &["shm", "tcp", CLEAR_TCP]),
    ("rpc-rate", 32, &["shm", CLEAR_TCP]),
];

/// Tests of the Python package, with their links.
const PYTHON: &[(&str, usize, &[&str])] =
    &[("python-latency", 8, &["shm"]), ("python-bandwidth", 64 * MIB, &["shm"])];

/// Each runs on 2 ranks and on 4, and its test's name ends with that number.
const PATTERN_SIZES: &[(&str, &[usize])] = &[
    ("halo", &[KIB, 64 * KIB]),
    ("alltoall", &[KIB, 256 * KIB]),
    ("allreduce", &[8, 4 * KIB, 256 * KIB, 16 * MIB]),
    ("barrier", &[8]),
    ("probe", &[KIB]),
    ("workers", &[64]),
    ("strided", &[4 * KIB, 512 * KIB]),
    ("window-fence", &[4 * KIB]),
    ("window-lock", &[4 * KIB]),
];
const COLLECTIVE_SIZES: &[(&str, &[usize])] = &[
    ("barrier", &[8]),
    ("allreduce", &[8, KIB, 64 * KIB, MIB, 64 * MIB]),
    ("broadcast", &[8, KIB, 64 * KIB, MIB, 64 * MIB]),
];
/// Of the whole tensor.
const TENSORS: &[usize] = &[4, 64 * KIB, MIB, 64 * MIB];
const TORCH_SIZES: &[(&str, &[usize])] = &[
    ("allreduce", TENSORS),
    ("allgather", TENSORS),
    ("reducescatter", TENSORS),
    ("broadcast", TENSORS),
    ("alltoall", TENSORS),
    // Steps of a model that has so many bytes of gradients.
    ("ddp", &[16 * MIB]),
];
/// The size is a page's. There are 4,096 of the longer, and 1,048,576 of the shorter.
const KV_ROWS: [(&str, usize); 5] =
    [("pages", 16 * KIB), ("pages", KIB), ("start", 16 * KIB), ("start", KIB), ("poll", 16 * KIB)];
const PERFTESTS: [&str; 6] = ["tag_lat", "tag_bw", "ucp_am_lat", "ucp_am_bw", "ucp_put_lat", "ucp_put_bw"];

/// One test at one size on one link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Case {
    pub link: String,
    pub test: String,
    pub size: usize,
}

impl Case {
    pub fn is_headline(&self) -> bool {
        HEADLINES.contains(&(&self.test, self.size))
    }

    /// Whether it is slow and has no peer, so that a few rounds are enough.
    pub fn is_alone(&self) -> bool {
        ALONE.iter().any(|(test, ..)| *test == self.test)
    }

    /// Those of a row whose test's name ends with them.
    pub fn ranks(&self) -> Option<usize> {
        self.test.rsplit_once('-').filter(|_| sizes_by_ranks(&self.link).is_some())?.1.parse().ok()
    }

    pub fn is_python(&self) -> bool {
        PYTHON.iter().any(|(test, ..)| *test == self.test) || self.is_torch() || self.is_kv()
    }

    pub fn is_kv(&self) -> bool {
        matches!(&self.link[..], KV | KV_TCP)
    }

    pub fn is_torch(&self) -> bool {
        matches!(&self.link[..], TORCH | TORCH_TCP)
    }

    /// Whether it is one of those that a change to the core must be judged by.
    fn is_gate(&self) -> bool {
        matches!(
            (self.link.as_str(), self.test.as_str()),
            ("shm" | CLEAR_TCP, "latency" | "bandwidth" | "burst" | "list")
                | ("shm", "rate" | "threads" | "traced-latency" | "rpc")
                | (CLEAR_TCP, "stream-bandwidth")
                | ("tcp", "latency" | "rate" | "bandwidth")
        )
    }

    /// Whether `--rows` names it: as `headline`, `gates`, `TEST` or `TEST:SIZE`.
    fn matches(&self, filter: &str) -> bool {
        let plain = |text: &str| text.to_lowercase().replace(' ', "").trim_end_matches(['b', 'i']).to_owned();
        match filter.split_once(':') {
            Some((test, size)) => {
                self.matches(test)
                    && [size_label(self.size), self.size.to_string()].iter().any(|s| plain(s) == plain(size))
            }
            None => match plain(filter).as_str() {
                "headline" => self.is_headline(),
                "gates" => self.is_gate(),
                test => test == self.test,
            },
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_alone() {
            f.write_str(&self.test)
        } else {
            write!(f, "{}, {}", self.test, size_label(self.size))
        }
    }
}

/// The name that Weftline has for one of [`LINKS`].
pub fn real_link(link: &str) -> &str {
    match link {
        CLEAR_TCP | TORCH_TCP | KV_TCP => "tcp",
        PATTERNS | PERFTEST | COLLECTIVES | TORCH | KV => "shm",
        link => link,
    }
}

/// The tests of a link whose rows run on 2 ranks and on 4.
fn sizes_by_ranks(link: &str) -> Option<&'static [(&'static str, &'static [usize])]> {
    match link {
        PATTERNS => Some(PATTERN_SIZES),
        COLLECTIVES => Some(COLLECTIVE_SIZES),
        TORCH => Some(TORCH_SIZES),
        TORCH_TCP => Some(&TORCH_SIZES[..TORCH_SIZES.len() - 1]),
        _ => None,
    }
}

/// Every row of a link, in the order of the report.
pub fn all(link: &str) -> Vec<Case> {
    let case = |test: String, size| Case { link: link.into(), test, size };
    if let Some(sizes) = sizes_by_ranks(link) {
        let rows = sizes.iter().flat_map(|&(name, sizes)| sizes.iter().map(move |&size| (name, size)));
        return [2, 4]
            .iter()
            .flat_map(|ranks| rows.clone().map(move |(name, size)| case(format!("{name}-{ranks}"), size)))
            .collect();
    } else if let KV | KV_TCP = link {
        let rows = KV_ROWS.iter().filter(|row| link == KV || row.0 == "pages");
        return rows.map(|&(test, size)| case(test.into(), size)).collect();
    } else if link == PERFTEST {
        return PERFTESTS
            .iter()
            .flat_map(|&test| [8, 4 * KIB, MIB].map(|size| case(test.into(), size)))
            .collect();
    }
    let rows = (SWEEP.map(|size| ("latency", size)).into_iter())
        .chain([("rate", 8)])
        .chain(SWEEP.map(|size| ("bandwidth", size)))
        .chain([64 * KIB, MIB, 16 * MIB].map(|size| ("rewrite", size)))
        .chain(
            [SITUATIONS, SERVICES, PYTHON, ALONE]
                .into_iter()
                .flatten()
                .filter(|(.., links)| links.contains(&link))
                .map(|&(test, size, _)| (test, size)),
        );
    rows.map(|(test, size)| case(test.into(), size)).collect()
}

/// The rows of `links` that some filter names, or all of them if there is no filter.
pub fn select(links: &[&str], filters: &[String]) -> Result<Vec<Case>> {
    let mut cases: Vec<_> = links.iter().flat_map(|link| all(link)).collect();
    for filter in filters {
        let mut tests: Vec<_> = cases.iter().map(|case| case.test.as_str()).collect();
        tests.sort_unstable();
        tests.dedup();
        ensure!(
            cases.iter().any(|case| case.matches(filter)),
            "no row matches {filter:?}; the tests are {}, and the sizes {}",
            tests.join(", "),
            SWEEP.map(size_label).join(", ")
        );
    }
    cases.retain(|case| filters.is_empty() || filters.iter().any(|filter| case.matches(filter)));
    Ok(cases)
}

pub fn size_label(size: usize) -> String {
    match size {
        MIB.. => format!("{} MiB", size / MIB),
        KIB.. => format!("{} KiB", size / KIB),
        _ => format!("{size} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(filters: &[&str]) -> Result<Vec<String>> {
        let filters: Vec<_> = filters.iter().map(ToString::to_string).collect();
        Ok(select(&[CLEAR_TCP], &filters)?.iter().map(Case::to_string).collect())
    }

    #[test]
    fn filters_name_rows_as_people_write_sizes() {
        let chosen =
            labels(&["Rate", "latency:8", "bandwidth:64k", "rewrite:1 MiB", "rewrite:65536"]).unwrap();
        assert_eq!(
            chosen,
            ["latency, 8 B", "rate, 8 B", "bandwidth, 64 KiB", "rewrite, 64 KiB", "rewrite, 1 MiB"]
        );
        assert_eq!(labels(&["headline"]).unwrap().len(), HEADLINES.len());
        assert_eq!(
            labels(&["gates:64k"]).unwrap(),
            ["latency, 64 KiB", "bandwidth, 64 KiB", "stream-bandwidth, 64 KiB"]
        );
    }

    #[test]
    fn filter_that_names_nothing_is_an_error() {
        assert!(labels(&["rate", "latency:9"]).unwrap_err().to_string().contains("\"latency:9\""));
    }
}
