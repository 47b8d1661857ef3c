//! `weftline report`: what held a job up, and where its trace's time and bytes went, as text or as one page.

mod findings;
mod html;
mod read;
mod summary;
mod tables;
mod waiting;

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use weftline_trace::file::{EXTENSION, MAGIC};

use self::summary::Summary;
use crate::{output, trace};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

#[derive(clap::Args)]
pub struct Args {
    /// A trace from `weftline trace`, a process's file of records, or a folder of those
    file: PathBuf,
    /// Write one self-contained page instead [default: FILE.html]
    #[arg(long, value_name = "PAGE")]
    html: Option<Option<PathBuf>>,
    /// The most rows in each table
    #[arg(long, value_name = "N", default_value_t = 30)]
    rows: usize,
}

pub fn run(args: &Args) -> Result<()> {
    let summary = summarize(&args.file).with_context(|| format!("cannot read {}", args.file.display()))?;
    summary.warnings.iter().for_each(|warning| eprintln!("weftline: warning: {warning}"));
    let accounts = summary.waits.accounts(summary.processes.len());
    let (findings, tables) =
        (findings::all(&summary, &accounts), tables::all(&summary, &accounts, args.rows));
    let headline =
        format!("{} processes over {}", summary.processes.len(), output::duration(summary.length_ns));
    if let Some(page) = &args.html {
        let (trace, name) = (std::fs::canonicalize(&args.file)?, args.file.file_name().unwrap_or_default());
        let page = page.clone().unwrap_or_else(|| trace.with_added_extension("html"));
        ensure!(std::fs::canonicalize(&page).ok() != Some(trace), "the page would replace the trace");
        let text = html::page(&name.to_string_lossy(), (&headline, &findings), &summary, &accounts, &tables);
        std::fs::write(&page, text).with_context(|| format!("cannot write {}", page.display()))?;
        return output::print(page.display());
    }
    output::print(format_args!(
        "{}\n{headline}",
        findings.iter().map(|it| output::wrapped(it)).collect::<String>()
    ))?;
    for table in tables {
        let figures = Vec::from_iter(table.first_figure..table.headings.len());
        output::print(format_args!(
            "\n{}\n{}",
            table.title,
            output::table(table.headings, &figures, table.rows)
        ))?;
        if table.more > 0 {
            output::print(format_args!("and {} more, which --rows shows", table.more))?;
        }
    }
    Ok(())
}

fn summarize(path: &Path) -> Result<Summary> {
    if !path.is_dir() {
        let mut input = BufReader::with_capacity(1 << 18, File::open(path)?);
        let start = input.fill_buf()?;
        if start.starts_with(&GZIP_MAGIC) {
            return read::summarize(BufReader::new(flate2::bufread::GzDecoder::new(input)));
        } else if !start.starts_with(&MAGIC) {
            return read::summarize(input);
        }
    }
    let recordings = trace::open_all(&[path.into()])?;
    ensure!(!recordings.is_empty(), "it has no records, whose files' names end in .{EXTENSION}");
    let mut exported = BufWriter::new(tempfile::tempfile()?);
    trace::export(recordings, &mut exported)?;
    let mut exported = exported.into_inner()?;
    exported.rewind()?;
    read::summarize(BufReader::new(exported))
}
