//! The licences of the crates that are compiled into the packages, which must travel with them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde::Deserialize;

use crate::shell;

const OURS: &str =
    "Weftline is copyright The Weftline authors. You may use it under the MIT licence or the Apache
licence, version 2.0: see LICENSE-MIT and LICENSE-APACHE. It holds parts of Rust's standard library, which is
copyright The Rust Project Contributors, on the same terms. The crates that it is built with follow.
";

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    version: String,
    manifest_path: PathBuf,
}

/// The folders of other people's crates that go into these packages of ours, for a target.
pub fn crates_of(packages: &[&str], target: &str) -> Result<BTreeSet<PathBuf>> {
    let mut tree = shell::cargo();
    tree.args(["tree", "--locked", "--edges=normal,no-proc-macro", "--prefix=none", "--target", target]);
    tree.args(packages.contains(&"weftline-py").then_some("--features=weftline-py/python"));
    let tree = shell::output(tree.args(packages.iter().map(|package| format!("-p{package}"))))?;
    // Our own crates' lines go on with their paths.
    let is_used =
        |package: &Package| tree.lines().any(|line| line == format!("{} v{}", package.name, package.version));
    let mut metadata = shell::cargo();
    metadata.args(["metadata", "--locked", "--features=weftline-py/python", "--format-version=1"]);
    let metadata: Metadata =
        serde_json::from_str(&shell::output(metadata.args(["--filter-platform", target]))?)?;
    let used = metadata.packages.into_iter().filter(is_used);
    Ok(used.filter_map(|package| Some(package.manifest_path.parent()?.into())).collect())
}

/// Each distinct text once, under the names of its crates.
pub fn copyright(crates: &BTreeSet<PathBuf>) -> Result<String> {
    let mut users: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for folder in crates {
        let mut texts = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().to_uppercase();
            if ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE"]
                .iter()
                .any(|start| name.starts_with(start))
                && entry.file_type()?.is_file()
            {
                texts.push(fs::read_to_string(entry.path())?);
            }
        }
        if texts.is_empty() {
            let manifest = fs::read_to_string(folder.join("Cargo.toml"))?;
            texts.extend(manifest.lines().find(|line| line.starts_with("license")).map(String::from));
        }
        for text in texts {
            let name = folder.file_name().unwrap_or_default().display().to_string();
            users.entry(text.trim().into()).or_default().push(name);
        }
    }
    let sections = users.iter().map(|(text, names)| format!("\n==== {}\n\n{text}\n", names.join(", ")));
    Ok([OURS.into()].into_iter().chain(sections).collect())
}
