//! The file in which an endpoint under an MPI or NCCL tells `weftline run` what it carried. The format is
//! described there.

use std::fs::File;

/// Names the folder. It is no setting: only `weftline run` gives it.
pub const FOLDER_VARIABLE: &str = "_WEFTLINE_REPORT_DIR";

#[derive(Debug)]
pub struct Report {
    file: File,
    /// A forked child's copy writes nothing.
    process: u32,
}

impl Report {
    /// `None` unless one is asked for. A node that does not see the folder leaves the proof to the others.
    pub fn start(api: &str) -> Option<Self> {
        let folder = std::env::var_os(FOLDER_VARIABLE)?;
        let (file, _) =
            tempfile::NamedTempFile::with_prefix_in(format!("{api}."), folder).ok()?.keep().ok()?;
        Some(Self { file, process: std::process::id() })
    }

    /// The totals only grow, so each text covers the one before.
    pub fn update(&self, totals: &[(&str, crate::Traffic)], is_final: bool) {
        let mut text = format!("weftline-report 2 {}\n", if is_final { "shut" } else { "open" });
        for (link, traffic) in totals {
            text += &format!("{link} {} {}\n", traffic.messages_sent, traffic.bytes_sent);
        }
        if self.process == std::process::id()
            && let Err(error) = weftline_sys::file::write_all_at(&self.file, text.as_bytes(), 0)
        {
            tracing::warn!("cannot write a report for `weftline run`: {error}");
        }
    }
}
