//! Which of our libraries an MPI job is put on.

use anyhow::{Result, ensure};

use super::launcher::{Launcher, Mpi};
use super::library::Library;

/// The ways that the MPI has, best first, and why.
pub fn ways(mpi: &Mpi, wanted: Option<Library>) -> Result<(Vec<Library>, &'static str)> {
    let open_mpi_has_ucx = mpi.open_mpi.as_ref().map(|open_mpi| open_mpi.has_ucx);
    let (has_ucx, has_libfabric, reason) = match (mpi.launcher, open_mpi_has_ucx) {
        (Launcher::Hydra { has_ucx: true, has_libfabric }, _) => {
            (true, has_libfabric, "this MPICH has UCX support")
        }
        (Launcher::Hydra { has_libfabric, .. }, _) => (false, has_libfabric, "this MPICH has no UCX support"),
        (Launcher::OpenMpi, Some(true)) => (true, true, "this Open MPI has UCX support"),
        (Launcher::OpenMpi, Some(false)) => (false, true, "this Open MPI has no UCX support"),
        (Launcher::OpenMpi, None) => (wanted.is_some(), true, "no ompi_info tells what this Open MPI has"),
        (Launcher::Unknown, Some(false)) => {
            (wanted.is_some(), true, "the Open MPI on the PATH has no UCX support")
        }
        (Launcher::Unknown, _) => (true, true, "the command names no MPI, so libfabric is set up too"),
    };
    let mut ways = Vec::from_iter(
        has_ucx.then_some(Library::Ucx).into_iter().chain(has_libfabric.then_some(Library::Libfabric)),
    );
    ensure!(
        !ways.is_empty(),
        "the launcher belongs to an MPICH with neither UCX nor libfabric, which cannot use Weftline. Use Open MPI, or an \
         MPICH configured with --with-device=ch4:ucx"
    );
    let Some(wanted) = wanted else { return Ok((ways, reason)) };
    ways.retain(|&way| way == wanted);
    ensure!(!ways.is_empty(), "the launcher's MPI cannot use {}: leave out --via", wanted.name());
    Ok((ways, "--via says so"))
}

#[test]
fn ucx_comes_first_wherever_the_mpi_has_it() {
    use Library::*;
    let of = |launcher, has_ucx: Option<bool>, wanted| {
        let open_mpi = has_ucx.map(|has_ucx| super::launcher::OpenMpi { has_ucx, ..Default::default() });
        ways(&Mpi { launcher, open_mpi }, wanted).map(|found| found.0).ok()
    };
    let hydra = |has_ucx, has_libfabric| Launcher::Hydra { has_ucx, has_libfabric };
    assert_eq!(of(Launcher::OpenMpi, Some(true), None), Some(vec![Ucx, Libfabric]));
    assert_eq!(of(Launcher::OpenMpi, Some(true), Some(Libfabric)), Some(vec![Libfabric]));
    assert_eq!(of(Launcher::OpenMpi, Some(false), None), Some(vec![Libfabric]));
    assert_eq!(of(Launcher::OpenMpi, Some(false), Some(Ucx)), None);
    assert_eq!(of(Launcher::Unknown, Some(false), Some(Ucx)), Some(vec![Ucx]));
    assert_eq!(of(hydra(true, false), None, None), Some(vec![Ucx]));
    assert_eq!(of(hydra(true, false), None, Some(Libfabric)), None);
    assert_eq!(of(hydra(false, false), None, None), None);
}
