//! `weftline run`: starts an MPI or NCCL job on Weftline, and checks that it went that way.

mod choice;
mod forward;
mod launch;
mod launcher;
mod library;
mod reports;
mod signals;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow, bail, ensure};

use launch::Launch;
use launcher::{Launcher, Mpi};
use library::{Environment, Library, NETMOD};
use reports::Reports;
pub use signals::{exit_code, forward_until_exit, stop_forwarding};

#[derive(clap::Args)]
pub struct Args {
    /// Put the job's NCCL or RCCL on Weftline, and leave its MPI as it is
    #[arg(long)]
    nccl: bool,
    /// The interface by which the MPI reaches Weftline [default: ucx if the MPI has it]
    #[arg(long, value_enum, ignore_case = true, conflicts_with = "nccl")]
    via: Option<Library>,
    /// Make each MPICH rank a node of its own, so that Weftline carries a host's own messages too
    #[arg(long, conflicts_with = "nccl")]
    rank_per_node: bool,
    /// The folder that holds libweftline_ucp.so, libweftline_fi.so or libnccl-net-weftline.so, on every node [default: beside this program, or its install's]
    #[arg(long, value_name = "DIR")]
    provider_dir: Option<PathBuf>,
    /// Print the messages and bytes that each link carried, when the job ends
    #[arg(long)]
    stats: bool,
    /// Where the ranks leave word that they used Weftline; some node must see it [default: $HOME]
    #[arg(long, value_name = "DIR")]
    report_dir: Option<PathBuf>,
    /// Do not check afterwards that the job used Weftline
    #[arg(long, conflicts_with_all = ["stats", "report_dir"])]
    no_check: bool,
    /// Print the settings and the command for a shell, and run nothing
    #[arg(long, conflicts_with_all = ["stats", "report_dir"])]
    dry_run: bool,
    /// The launcher and its arguments, as in `mpirun -n 4 ./app`
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    // A mistyped setting is better reported once here than by every rank.
    weftline::Config::from_env()?;
    let reports =
        if args.no_check || args.dry_run { None } else { Some(Reports::new(args.report_dir.as_deref())?) };
    let mpi = Mpi::of(&args.command);
    let (library, launch) = choose(args, &mpi, reports.as_ref().map(Reports::dir))?;
    if args.dry_run {
        println!("{}", launch.for_shell()?);
        return Ok(ExitCode::SUCCESS);
    }

    let status = forward_until_exit(
        Command::new(&launch.command[0]).args(&launch.command[1..]).envs(&launch.settings),
    )?;

    if let Some(reports) = reports {
        let totals = reports.totals()?;
        if args.stats {
            eprint!("{totals}");
        }
        ensure!(
            totals.endpoints > 0 || !status.success(),
            "the job ended well, but none of its processes used Weftline. Either {}, or no node can write to \
             {} (choose another folder with --report-dir, or pass --no-check)",
            library.likely_bypass(),
            reports.dir().parent().unwrap_or(reports.dir()).display()
        );
        if library == Library::Nccl && status.success() && totals.were_idle() {
            eprintln!(
                "weftline: NCCL loaded the plug-in and sent nothing through it. Between the GPUs of one host, \
                 NCCL uses its own transports"
            );
        } else if args.stats && status.success() && totals.were_idle() && mpi.launcher != Launcher::OpenMpi {
            eprintln!(
                "weftline: nothing was sent. Within a host MPICH uses its own shared memory, but for --rank-per-node"
            );
        }
    }
    Ok(exit_code(status))
}

/// Plans the job on the best library that can serve it, and says which.
fn choose(args: &Args, mpi: &Mpi, report_dir: Option<&Path>) -> Result<(Library, Launch)> {
    let environment = Environment::from_iter(std::env::vars_os());
    let plan = |library| {
        let mut settings = settings(args, library, mpi, &environment)?;
        settings.extend(report_dir.map(|dir| (weftline::report::FOLDER_VARIABLE.into(), dir.into())));
        Launch::plan(library, mpi, &args.command, &environment, settings)
    };
    if args.nccl {
        return Ok((Library::Nccl, plan(Library::Nccl)?));
    }
    let (ways, reason) = choice::ways(mpi, args.via)?;
    let (library, launch, reason) = match (plan(ways[0]), ways.get(1)) {
        (Ok(launch), _) => (ways[0], launch, reason.to_owned()),
        (Err(error), Some(&other)) => match plan(other) {
            Ok(launch) => (other, launch, format!("UCX's interface cannot serve: {error}")),
            Err(_) => return Err(error),
        },
        (Err(error), None) => return Err(error),
    };
    eprintln!("weftline: using {} ({reason})", library.name());
    let ignored = Vec::from_iter(
        ["UCX_TLS", "UCX_NET_DEVICES"].into_iter().filter(|name| std::env::var_os(name).is_some()),
    );
    if library == Library::Ucx && !ignored.is_empty() {
        eprintln!(
            "weftline: ignoring {}; WEFTLINE_LINKS and WEFTLINE_INTERFACES choose the way",
            ignored.join(" and ")
        );
    }
    Ok((library, launch))
}

fn settings(args: &Args, library: Library, mpi: &Mpi, environment: &Environment) -> Result<Environment> {
    let dir_of = |library| provider_dir(library, args.provider_dir.as_deref());
    let mut settings = library.settings(environment, &dir_of(library)?);
    // A script may start an MPICH that has either, or a program that calls either itself.
    if mpi.launcher == Launcher::Unknown && args.via.is_none() && library != Library::Nccl {
        settings.remove(std::ffi::OsStr::new(NETMOD));
        let other = if library == Library::Ucx { Library::Libfabric } else { Library::Ucx };
        settings.extend(dir_of(other).into_iter().flat_map(|dir| other.loading(environment, &dir)));
    }
    settings.extend(args.rank_per_node.then(|| ("MPIR_CVAR_NOLOCAL".into(), "1".into())));
    Ok(settings)
}

/// The folder that holds one of our libraries: this program's, or its install's `lib/SUBFOLDER`.
pub fn library_dir(file: &str, subfolder: &str) -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot tell where this program is")?;
    let bin = program.parent().unwrap_or(&program);
    let prefix = bin.parent().unwrap_or(bin);
    let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let installed = ["lib", "lib64", &multiarch].map(|lib| prefix.join(lib).join(subfolder));
    first_that_holds(file, &[&[bin.to_owned()], &installed[..]].concat())
}

fn first_that_holds(file: &str, candidates: &[PathBuf]) -> Result<PathBuf> {
    let Some(found) = candidates.iter().find(|dir| dir.join(file).is_file()) else {
        let searched: Vec<_> = candidates.iter().map(|dir| dir.display().to_string()).collect();
        bail!("{file} is not in {}. Build it with `cargo build --release`", searched.join(", "));
    };
    Ok(std::path::absolute(found)?)
}

fn provider_dir(library: Library, chosen: Option<&Path>) -> Result<PathBuf> {
    let found = match chosen {
        Some(dir) => first_that_holds(library.file(), &[dir.to_owned()]),
        None => library_dir(library.file(), library.subfolder()),
    };
    let found = found.map_err(|error| anyhow!("{error}, or name its folder with --provider-dir"))?;
    let (loader, separators) = library.loader();
    if let Some(separator) = found.to_string_lossy().chars().find(|letter| separators.contains(letter)) {
        bail!(
            "{loader} cannot load a library from {}, because it splits its list of paths at each `{separator}`",
            found.display()
        );
    }
    Ok(found)
}
