//! MPI programs, our own and Debian's, on each MPI and link.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use weftline_testkit::Network;

use super::job::{Job, Outcome, Via};
use super::{Case, Mpi, Workshop, two_hosts};

#[derive(Clone, Copy, PartialEq)]
enum Program {
    /// `mpi_test.c`, with its argument.
    Ours(&'static str),
    Hpcc,
    NetPipe,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// One host, with only this link allowed.
    Link(&'static str),
    /// One host that has a GPU driver, so that any buffer may be on a GPU.
    BesideGpu,
    TwoHosts,
}

#[derive(Clone, Copy, PartialEq)]
struct Plan {
    mpi: Mpi,
    via: Via,
    program: Program,
    ranks: usize,
    place: Place,
}

pub fn cases() -> Vec<Case> {
    use {Mpi::*, Place::*, Program::*, Via::*};
    let plan = |(mpi, via), program, ranks, place| Plan { mpi, via, program, ranks, place };
    let short = [
        plan((OpenMpi4, Ucx), Ours("single"), 4, Link("shm")),
        plan((OpenMpi4, Ucx), Ours("threads"), 2, Link("tcp")),
        plan((OpenMpi4, Ucx), Ours("single"), 4, TwoHosts),
        plan((Mpich4, Ucx), Ours("single"), 4, Link("tcp")),
        plan((Mpich5, Ucx), Ours("threads"), 2, Link("shm")),
        plan((Mpich5, Ucx), Ours("single"), 2, BesideGpu),
        plan((OpenMpi4, Libfabric), Ours("single"), 4, Link("shm")),
        plan((OpenMpi4, Libfabric), Ours("threads"), 2, Link("tcp")),
        plan((OpenMpi4, Libfabric), Ours("single"), 4, TwoHosts),
        plan((Mpich5, Libfabric), Ours("threads"), 2, Link("shm")),
        plan((Mpich5, Libfabric), Ours("single"), 4, Link("tcp")),
        plan((Mpich5, Libfabric), Ours("single"), 2, BesideGpu),
    ];
    let mut plans = Vec::new();
    for way in Mpi::all() {
        for place in [Link("shm"), Link("tcp")] {
            for mode in ["single", "threads"] {
                plans.extend([2, 4, 8].map(|ranks| plan(way, Ours(mode), ranks, place)));
            }
            // Debian builds hpcc for Open MPI alone.
            plans.extend((way.0 == OpenMpi4).then_some(plan(way, Hpcc, 4, place)));
            plans.extend(matches!(way.0, OpenMpi4 | Mpich4).then_some(plan(way, NetPipe, 2, place)));
        }
        let elsewhere = [(4, Link("udp")), (2, BesideGpu), (4, TwoHosts)];
        plans.extend(elsewhere.map(|(ranks, place)| plan(way, Ours("single"), ranks, place)));
    }
    let case = |plan: Plan| Case::new(plan.name(), short.contains(&plan), move |workshop| plan.run(workshop));
    plans.into_iter().map(case).collect()
}

impl Plan {
    fn name(&self) -> String {
        let program = match self.program {
            Program::Ours(mode) => mode,
            Program::Hpcc => "hpcc",
            Program::NetPipe => "netpipe",
        };
        let place = match self.place {
            Place::Link(link) => link,
            Place::BesideGpu => "beside-gpu",
            Place::TwoHosts => "two-hosts",
        };
        format!("{} {} {program} {}-ranks {place}", self.mpi.name(), self.via.name(), self.ranks)
    }

    /// Returns what each link carried, in words.
    fn run(&self, workshop: &Workshop) -> Result<String> {
        let scratch = tempfile::tempdir()?;
        let network = Network::new();
        let (here, there) = (network.host(), network.host());
        let mut job = Job::new(&here, &workshop.programs, scratch.path(), self.via);
        job.command.args(self.mpi.launcher(self.ranks)?);
        job.use_gpu_doubles(self.place == Place::BesideGpu);
        let links = match self.place {
            Place::Link(link) => {
                job.command.env("WEFTLINE_LINKS", link).args(self.mpi.on_this_host());
                vec![link]
            }
            Place::BesideGpu => {
                job.command.args(self.mpi.on_this_host());
                vec!["shm"]
            }
            Place::TwoHosts => {
                job.command.args(two_hosts::join(self.mpi, &here, &there, self.ranks, scratch.path())?);
                vec!["shm", "tcp"]
            }
        };
        job.command.args(self.prepare(workshop, scratch.path())?);

        let outcome = job.run()?;
        let least_bytes = self.judge(&outcome, scratch.path()).with_context(|| outcome.output.clone())?;
        outcome.expect_traffic(&links, least_bytes)
    }

    /// Returns the program and its arguments.
    fn prepare(&self, workshop: &Workshop, scratch: &Path) -> Result<Vec<PathBuf>> {
        Ok(match self.program {
            Program::Ours(mode) => vec![self.mpi.build("mpi_test", workshop.compiled.path())?, mode.into()],
            Program::Hpcc => {
                let input = "/usr/share/doc/hpcc/examples/_hpccinf.txt";
                fs::copy(input, scratch.join("hpccinf.txt")).context("this needs Debian's hpcc")?;
                vec!["hpcc".into()]
            }
            Program::NetPipe => {
                let program = if self.mpi.is_mpich() { "NPmpich2" } else { "NPopenmpi" };
                [program, "-i", "-n", "10", "-u", "8388608"].map(Into::into).into()
            }
        })
    }

    /// Checks the program's own verdict, and returns a number of bytes that it must have sent.
    fn judge(&self, outcome: &Outcome, scratch: &Path) -> Result<u64> {
        let output = &outcome.output;
        match self.program {
            Program::Ours(_) => outcome.passed(),
            Program::Hpcc => {
                let report = fs::read_to_string(scratch.join("hpccoutf.txt"))?;
                ensure!(report.contains("\nSuccess=1\n") && !report.contains("FAILED"), "{report}");
                // Its ping-pong alone moves messages of this size.
                Ok(2_000_000)
            }
            Program::NetPipe => {
                ensure!(
                    output.contains("Integrity check passed") && !output.contains("failed"),
                    "NetPIPE failed"
                );
                Ok(8 << 20)
            }
        }
    }
}
