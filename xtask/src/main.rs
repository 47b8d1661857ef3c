//! Tasks for developers: `cargo xtask --help`. Each task is a module with a line in [`Task`].

mod circles;
mod compare;
mod full;
mod fuzz;
mod gpu_kit;
mod instructions;
mod mpi;
mod ofi;
mod package;
mod shell;
mod soak;
mod trace_cost;
mod vm;
mod windows;

use clap::Parser;

/// Tasks for Weftline's developers.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Check that no modules import each other in a circle.
    Circles(circles::Args),
    /// Measure Weftline beside UCX, Open MPI, MPICH and libfabric.
    Compare(compare::Args),
    /// Run the slow suites, of which CI runs only a short case.
    Full(full::Args),
    /// Run the decoders and the engine under libFuzzer.
    Fuzz(fuzz::Args),
    /// Build a folder that tests and measures GPU memory on a machine with no Rust.
    GpuKit(gpu_kit::Args),
    /// Count the instructions of a short message in each API, and check them against their gates.
    Instructions(instructions::Args),
    /// Run MPI programs on the libfabric provider.
    Mpi(mpi::Args),
    /// Measure the ofi link beside a bare program on the same provider.
    Ofi(ofi::Args),
    /// Build the DEBs, the RPMs, the tarball, the ZIP and the wheels, into target/packages.
    Package(package::Args),
    /// Check that nothing leaks as peers join, leave and are killed.
    Soak(soak::Args),
    /// Measure what tracing costs, switched off and on.
    TraceCost(trace_cost::Args),
    /// Test the verbs link in a QEMU guest that has Soft-RoCE or Soft-iWARP devices.
    VmTest(vm::Args),
    /// Run Cargo for Windows, with MinGW.
    Windows(windows::Args),
    /// Build for Windows, and check that build under Wine.
    Wine,
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Circles(args) => circles::run(&args),
        Task::Compare(args) => compare::run(&args),
        Task::Full(args) => full::run(&args),
        Task::Fuzz(args) => fuzz::run(&args),
        Task::GpuKit(args) => gpu_kit::run(&args),
        Task::Instructions(args) => instructions::run(&args),
        Task::Mpi(args) => mpi::run(&args),
        Task::Ofi(args) => ofi::run(&args),
        Task::Package(args) => package::run(&args),
        Task::Soak(args) => soak::run(&args),
        Task::TraceCost(args) => trace_cost::run(&args),
        Task::VmTest(args) => vm::run(&args),
        Task::Windows(args) => windows::run(&args),
        Task::Wine => shell::run(&mut std::process::Command::new(
            shell::root().join("crates/weftline-testkit/wine/run"),
        )),
    }
}
