//! `weftline trace`: records a process tree, and turns its processes' files into one Perfetto trace.

mod describe;
mod export;
mod lanes;
pub mod perfetto;
mod survey;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use flate2::write::GzEncoder;
use weftline_trace::Ops;
use weftline_trace::file::{EXTENSION, ReadError, Recording};

pub use self::export::export;

const INJECTED_FILE: &str = "libweftline_roctx.so";

#[derive(clap::Args)]
pub struct Args {
    /// The trace to write. A name that ends in .gz is compressed
    #[arg(short, long, value_name = "FILE", default_value = "weftline.pftrace")]
    output: PathBuf,
    /// What to record: domains (api, activity, marker) and operations, as in `api,marker,-poll` [default: all]
    #[arg(long, value_name = "LIST", allow_hyphen_values = true, value_parser = checked_ops)]
    ops: Option<String>,
    /// Keep each process's records in this folder [default: a temporary one beside FILE]
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// Inject no library, and so leave out ROCTX and NVTX ranges
    #[arg(long)]
    no_inject: bool,
    /// Record the program's CUDA, HIP and HSA calls too, with the kernels and copies that they cause
    #[arg(long, conflicts_with_all = ["no_inject", "merge"])]
    gpu: bool,
    /// Run nothing, and merge these files of records, or folders of them
    #[arg(long, value_name = "PATH", num_args = 1.., conflicts_with_all = ["command", "ops", "keep", "no_inject"])]
    merge: Vec<PathBuf>,
    /// The program and its arguments, as in `weftline run -- mpirun -n 4 ./app`
    #[arg(required_unless_present = "merge", trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn checked_ops(list: &str) -> Result<String> {
    Ok(list.parse::<Ops>().map(|_| list.into())?)
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if !args.merge.is_empty() {
        let recordings = open_all(&args.merge)?;
        ensure!(!recordings.is_empty(), "found no records: their files' names end in .{EXTENSION}");
        return write(recordings, &args.output).map(|()| ExitCode::SUCCESS);
    }
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).envs(args.ops.as_ref().map(|ops| ("WEFTLINE_TRACE_OPS", ops)));
    if args.gpu || (weftline_sys::IS_LINUX && !args.no_inject) {
        inject(&mut command, args.gpu)?;
    }
    // A job's trace must not be lost to a mistake that shows now.
    let output = File::options().append(true).create(true).open(&args.output);
    let output = output.with_context(|| format!("cannot write {}", args.output.display()))?;
    let (folder, temporary) = match &args.keep {
        Some(folder) => (empty_folder(folder)?, None),
        None => {
            // The other nodes of a job are likelier to share the output's folder than the temporary one.
            let beside = fs::canonicalize(&args.output)
                .ok()
                .filter(|_| output.metadata().is_ok_and(|it| it.is_file()));
            let parent =
                beside.and_then(|file| Some(file.parent()?.into())).unwrap_or_else(std::env::temp_dir);
            let folder = tempfile::Builder::new().prefix("weftline-records-").tempdir_in(parent);
            let folder = folder.context("cannot make a folder for the records; name one with --keep")?;
            (folder.path().into(), Some(folder))
        }
    };
    let status = crate::run::forward_until_exit(command.env("WEFTLINE_TRACE", &folder))?;
    crate::run::stop_forwarding()?;

    let written = open_all(std::slice::from_ref(&folder)).and_then(|recordings| {
        if recordings.is_empty() {
            eprintln!("weftline: nothing was recorded. An MPI job uses Weftline only under `weftline run`");
        }
        write(recordings, &args.output)
    });
    if written.is_err() {
        temporary.map(tempfile::TempDir::keep);
    }
    written.with_context(|| format!("the records are still in {}, for --merge", folder.display()))?;
    Ok(crate::run::exit_code(status))
}

fn empty_folder(folder: &Path) -> Result<PathBuf> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    ensure!(files_in(folder)?.is_empty(), "{} has the records of an earlier run", folder.display());
    Ok(std::path::absolute(folder)?)
}

/// Has ROCTX and NVTX calls reach the library that records them, and with `gpu` has the drivers load it.
fn inject(command: &mut Command, gpu: bool) -> Result<()> {
    let library = crate::run::library_dir(INJECTED_FILE, "weftline")
        .map_err(|error| anyhow::anyhow!("{error}, or go without ROCTX and NVTX ranges with --no-inject"))?
        .join(INJECTED_FILE);
    ensure!(
        !library.as_os_str().as_encoded_bytes().iter().any(|byte| b": ".contains(byte)),
        "{} cannot be preloaded, since its path has a space or a colon; move it, or pass --no-inject",
        library.display()
    );
    let preloaded = [library.clone().into()].into_iter().chain(std::env::var_os("LD_PRELOAD"));
    command.env("LD_PRELOAD", preloaded.collect::<Vec<OsString>>().join(":".as_ref()));
    if gpu {
        // HSA starts its tools in this order, and ours needs the tracer.
        let tools = ["libroctracer64.so.4".into(), library.clone().into()];
        let tools: Vec<OsString> = tools.into_iter().chain(std::env::var_os("HSA_TOOLS_LIB")).collect();
        command.env("HSA_TOOLS_LIB", tools.join(" ".as_ref())).env("CUDA_INJECTION64_PATH", &library);
    }
    command.env("NVTX_INJECTION64_PATH", library);
    Ok(())
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut files = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == EXTENSION));
    Ok(files)
}

/// Opens these files of records, and those in these folders, each once.
pub fn open_all(paths: &[PathBuf]) -> Result<Vec<Recording>> {
    let mut files = std::collections::BTreeSet::new();
    for path in paths {
        let path = fs::canonicalize(path).with_context(|| format!("cannot read {}", path.display()))?;
        files.extend(if path.is_dir() { files_in(&path)? } else { vec![path] });
    }
    let mut recordings = Vec::new();
    for file in files {
        match Recording::open(&file) {
            Err(error @ ReadError::Empty) => eprintln!("weftline: warning: {}: {error}", file.display()),
            opened => recordings.push(opened.with_context(|| format!("cannot read {}", file.display()))?),
        }
    }
    Ok(recordings)
}

fn write(recordings: Vec<Recording>, path: &Path) -> Result<()> {
    let output = fs::canonicalize(path).ok();
    ensure!(
        recordings.iter().all(|recording| Some(recording.path()) != output.as_deref()),
        "{} is one of the files to merge",
        path.display()
    );
    let write = || {
        let file = File::create(path)?;
        if path.extension().is_some_and(|extension| extension == "gz") {
            let mut out =
                BufWriter::with_capacity(1 << 18, GzEncoder::new(file, flate2::Compression::fast()));
            let totals = export(recordings, &mut out)?;
            return out.into_inner()?.finish().map(|_| totals);
        }
        let mut out = BufWriter::with_capacity(1 << 18, file);
        export(recordings, &mut out).and_then(|totals| out.flush().map(|()| totals))
    };
    let (records, processes) = write().with_context(|| format!("cannot write {}", path.display()))?;
    eprintln!("weftline: {} has {records} records of {processes} processes", path.display());
    Ok(())
}
