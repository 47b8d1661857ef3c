//! The file in which an endpoint tells `weftline run` what it carried. The format is described there.

use std::collections::BTreeMap;
use std::fs::File;

use crate::abi::FI_EIO;
use crate::failure::complain;

/// Written when it is dropped.
pub struct Report {
    file: File,
    /// A forked child's copy writes nothing.
    process: u32,
    /// Messages and bytes sent, by link.
    sent: BTreeMap<&'static str, (u64, u64)>,
}

impl Report {
    /// `None` unless one is asked for. A node that does not see the folder leaves the proof to the others.
    pub fn start() -> Option<Self> {
        let folder = std::env::var_os("FI_WEFTLINE_REPORT_DIR")?;
        let (file, _) = tempfile::NamedTempFile::new_in(folder).ok()?.keep().ok()?;
        Some(Self { file, process: std::process::id(), sent: BTreeMap::new() })
    }

    pub fn add(&mut self, link: &'static str, messages: u64, bytes: u64) {
        let sent = self.sent.entry(link).or_default();
        *sent = (sent.0 + messages, sent.1 + bytes);
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        let mut text = String::from("weftline-report 1\n");
        for (link, (messages, bytes)) in &self.sent {
            text += &format!("{link} {messages} {bytes}\n");
        }
        if self.process == std::process::id()
            && let Err(error) = weftline_sys::file::write_all_at(&self.file, text.as_bytes(), 0)
        {
            complain(FI_EIO, format_args!("cannot write a report to FI_WEFTLINE_REPORT_DIR: {error}"));
        }
    }
}
