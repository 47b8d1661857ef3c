//! The file in which an endpoint tells `weftline run` what it carried. The format is described there.

use std::fs::File;

use weftline::Traffic;

use crate::log;

const FOLDER_VARIABLE: &str = "NCCL_WEFTLINE_REPORT_DIR";

pub struct Report(File);

impl Report {
    /// `None` unless one is asked for. A node that does not see the folder leaves the proof to the others.
    pub fn start() -> Option<Self> {
        let folder = std::env::var_os(FOLDER_VARIABLE)?;
        let (file, _) = tempfile::NamedTempFile::new_in(folder).ok()?.keep().ok()?;
        Some(Self(file))
    }

    /// The totals only grow, so each text covers the one before.
    pub fn update(&self, totals: &[(&str, Traffic)]) {
        let mut text = String::from("weftline-report 1\n");
        for (link, traffic) in totals {
            text += &format!("{link} {} {}\n", traffic.messages_sent, traffic.bytes_sent);
        }
        if let Err(error) = weftline_sys::file::write_all_at(&self.0, text.as_bytes(), 0) {
            log::warn(format_args!("cannot write a report to {FOLDER_VARIABLE}: {error}"));
        }
    }
}
