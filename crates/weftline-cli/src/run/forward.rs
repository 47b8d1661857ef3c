//! Has Open MPI pass our variables to other nodes, beside those that the user has it pass. Hydra and `srun` pass all.

use std::ffi::{OsStr, OsString};

use super::launcher::{Launcher, Mpi, is_launcher};
use super::library::Environment;

/// Open MPI 5 passes the variables that match, whatever else it is told.
const PATTERNS: &str = "PMIX_MCA_pmdl_ompi_include_envars";
/// Open MPI 4 refuses a job that has this list, and `-x` too.
const LIST: &str = "mca_base_env_list";
/// It gathers the `-x` of its files here, and takes those beside the command's.
const FLAGGED: &str = "OMPI_MCA_mca_base_env_list_internal";
pub const MCA_OPTIONS: [&str; 5] = ["-mca", "--mca", "-gmca", "--gmca", "--omca"];

/// Returns the command, with any change that this needs.
pub fn forward(
    names: &[String],
    mpi: &Mpi,
    command: &[OsString],
    environment: &Environment,
    settings: &mut Environment,
) -> Vec<OsString> {
    let extended = |own: &OsStr, separator: &str| {
        let items = [own].into_iter().filter(|own| !own.is_empty()).chain(names.iter().map(OsStr::new));
        Vec::from_iter(items).join(OsStr::new(separator))
    };
    let mut command = command.to_vec();
    if let Launcher::Hydra { .. } = mpi.launcher {
        return command;
    }
    let patterns = environment.get(OsStr::new(PATTERNS)).map_or(OsStr::new("OMPI_*,OPAL_*"), AsRef::as_ref);
    settings.insert(PATTERNS.into(), extended(patterns, ","));

    let (own, variable) =
        (mpi.open_mpi.clone().unwrap_or_default(), OsString::from(format!("OMPI_MCA_{LIST}")));
    let delimiter = if own.delimiter.is_empty() { ";" } else { &own.delimiter };
    let list = environment.get(&variable).map_or(OsStr::new(&own.list), AsRef::as_ref);
    let first = command
        .iter()
        .position(|word| word.to_str().is_some_and(is_launcher))
        .filter(|_| mpi.launcher == Launcher::OpenMpi);
    let options = &command[first.unwrap_or(command.len())..];
    let is_list =
        |words: &[OsString]| MCA_OPTIONS.iter().any(|option| words[0] == *option) && words[1] == LIST;
    if let (Some(first), Some(at)) = (first, options.windows(3).position(is_list)) {
        command[first + at + 2] = extended(&command[first + at + 2], delimiter);
    } else if !list.is_empty() {
        settings.insert(variable, extended(list, delimiter));
    } else if let Some(first) =
        first.filter(|_| options.iter().any(|word| word == "--tune" || word == "-tune"))
    {
        // That file's own `-x` would lose to the variable.
        for at in (first..command.len()).rev() {
            if at == first || command[at] == ":" {
                command.splice(at + 1..at + 1, names.iter().flat_map(|name| ["-x".into(), name.into()]));
            }
        }
    } else {
        settings.insert(FLAGGED.into(), extended(own.flagged.as_ref(), ";"));
    }
    command
}

#[cfg(test)]
mod tests {
    use super::super::launcher::OpenMpi;
    use super::*;

    /// The command, and then the list and the flagged variables.
    fn forwarded(command: &str, own: OpenMpi, environment: &[(&str, &str)]) -> [String; 3] {
        let command: Vec<OsString> = command.split(' ').map(Into::into).collect();
        let environment = environment.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let (mpi, mut settings) =
            (Mpi { launcher: Launcher::OpenMpi, open_mpi: Some(own) }, Environment::new());
        let command = forward(&["A".into(), "B".into()], &mpi, &command, &environment, &mut settings)
            .join(OsStr::new(" "));
        assert_eq!(settings[OsStr::new(PATTERNS)], "OMPI_*,OPAL_*,A,B");
        let setting = |name| settings.get(OsStr::new(name)).cloned().unwrap_or_default();
        [command, setting("OMPI_MCA_mca_base_env_list"), setting(FLAGGED)]
            .map(|text| text.into_string().unwrap())
    }

    #[test]
    fn ours_join_the_users_in_whichever_way_those_are_given() {
        let none = OpenMpi::default;
        assert_eq!(forwarded("mpirun -x C app", none(), &[]), ["mpirun -x C app", "", "A;B"]);
        assert_eq!(forwarded("mpirun app", OpenMpi { flagged: "C=1".into(), ..none() }, &[])[2], "C=1;A;B");
        let in_file = OpenMpi { list: "C=1".into(), delimiter: "+".into(), ..none() };
        assert_eq!(forwarded("mpirun app", in_file, &[]), ["mpirun app", "C=1+A+B", ""]);
        assert_eq!(
            forwarded("mpirun app", none(), &[("OMPI_MCA_mca_base_env_list", "C")])[1..],
            ["C;A;B", ""]
        );
        assert_eq!(
            forwarded("time mpirun --mca mca_base_env_list C app", none(), &[]),
            ["time mpirun --mca mca_base_env_list C;A;B app", "", ""]
        );
        assert_eq!(
            forwarded("mpirun --tune f one : two", none(), &[]),
            ["mpirun -x A -x B --tune f one : -x A -x B two", "", ""]
        );
    }
}
