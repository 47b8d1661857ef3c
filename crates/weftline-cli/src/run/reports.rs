//! Adds up the files in which the endpoints under an MPI or NCCL record what they carried.
//!
//! A file is named after its interface, up to a dot. Its first line is `weftline-report 2`, and `open` or `shut`. Then
//! comes `LINK MESSAGES BYTES` for what was sent over each link. An open endpoint writes it twice a second.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub struct Reports(tempfile::TempDir);

#[derive(Default)]
pub struct Totals {
    pub endpoints: usize,
    unfinished: usize,
    interfaces: BTreeSet<String>,
    /// Messages and bytes sent, by link.
    sent: BTreeMap<String, (u64, u64)>,
}

impl Reports {
    pub fn new(parent: Option<&Path>) -> Result<Self> {
        let within = |parent: PathBuf| {
            let made = std::path::absolute(&parent)
                .and_then(|parent| tempfile::Builder::new().prefix(".weftline-run-").tempdir_in(parent));
            made.map(Self).with_context(|| format!("cannot write to {}; see --report-dir", parent.display()))
        };
        match parent {
            Some(parent) => within(parent.to_owned()),
            // A cluster's nodes share the home folder. A container often has none that can be written.
            None => {
                within(std::env::home_dir().unwrap_or_default()).or_else(|_| within(std::env::temp_dir()))
            }
        }
    }

    pub fn dir(&self) -> &Path {
        self.0.path()
    }

    pub fn totals(&self) -> Result<Totals> {
        let mut totals = Totals::default();
        for entry in std::fs::read_dir(self.dir())? {
            let path = entry?.path();
            let text = std::fs::read_to_string(&path)?;
            totals.interfaces.extend(path.file_prefix().map(|name| name.display().to_string()));
            totals.add(&text).with_context(|| format!("cannot read the report {}", path.display()))?;
        }
        Ok(totals)
    }
}

impl Totals {
    /// Whether endpoints were opened, and each is known to have sent nothing.
    pub fn were_idle(&self) -> bool {
        self.endpoints > 0 && self.unfinished == 0 && self.sent.values().all(|&(messages, _)| messages == 0)
    }

    fn add(&mut self, report: &str) -> Result<()> {
        self.endpoints += 1;
        let mut lines = report.lines();
        match lines.next() {
            None | Some("weftline-report 2 open") => self.unfinished += 1,
            Some("weftline-report 2 shut") => {}
            Some(other) => {
                bail!("it starts with `{other}`; is the library from another version of Weftline?")
            }
        }
        for line in lines {
            let [link, messages, bytes] = line.split(' ').collect::<Vec<_>>()[..] else {
                bail!("`{line}` is not a link and two counts");
            };
            let sent = self.sent.entry(link.to_owned()).or_default();
            sent.0 += messages.parse::<u64>()?;
            sent.1 += bytes.parse::<u64>()?;
        }
        Ok(())
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "weftline: {} endpoint{}", self.endpoints, if self.endpoints == 1 { "" } else { "s" })?;
        if !self.interfaces.is_empty() {
            write!(f, " via {}", Vec::from_iter(self.interfaces.iter().map(String::as_str)).join(" and "))?;
        }
        if self.unfinished > 0 {
            write!(
                f,
                ", of which {} did not close, so their last half second is not counted",
                self.unfinished
            )?;
        }
        writeln!(f)?;
        for (link, (messages, bytes)) in &self.sent {
            writeln!(f, "weftline: {link} carried {bytes} bytes in {messages} messages")?;
        }
        Ok(())
    }
}

#[test]
fn reports_add_up_by_link() {
    let mut totals = Totals::default();
    for report in ["weftline-report 2 shut\nshm 2 30\ntcp 1 5\n", "", "weftline-report 2 open\nshm 1 12\n"] {
        totals.add(report).unwrap();
    }
    assert_eq!(
        totals.to_string(),
        "weftline: 3 endpoints, of which 2 did not close, so their last half second is not counted\n\
         weftline: shm carried 42 bytes in 3 messages\n\
         weftline: tcp carried 5 bytes in 1 messages\n"
    );
    assert!(totals.add("weftline-report 1\n").unwrap_err().to_string().contains("another version"));
}
