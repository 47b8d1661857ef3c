//! Which files are packaged, and where each goes.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::build::Built;
use super::settings::Settings;
use super::{VERSION, notices};
use crate::shell;

const DOC: &str = "share/doc/weftline";

/// What differs between systems.
pub struct Layout<'a> {
    /// Whether it goes in `/usr`, and not wherever the user likes.
    pub is_system: bool,
    pub lib: &'a str,
    pub zsh: &'a str,
}

pub struct Contents {
    built: Built,
    settings: Settings,
    /// The manual pages, each section in its folder.
    man: TempDir,
}

/// A folder that is being filled.
pub struct Tree(pub PathBuf);

impl Contents {
    pub fn gather(built: Built) -> Result<Self> {
        let settings = Settings::of(&built.command)?;
        let man = tempfile::tempdir()?;
        let pages = Tree(man.path().into());
        shell::run(Command::new(&built.command).arg("man-pages").arg(pages.folder("man1")?))?;
        pages.write("man5/weftline.conf.5", settings.manual_page())?;

        // Doxygen leaves the pages of names that have gone.
        let _ = fs::remove_dir_all(doxygen());
        fs::create_dir_all(doxygen())?;
        shell::run(Command::new("doxygen").current_dir(shell::root()))?;
        // It also makes one for each field of a struct, with names like `len`.
        pages.copy_into("man3", &list(&doxygen().join("man/man3"), "weftline*")?)?;
        shell::run(Command::new("gzip").arg("-9nr").arg(man.path()))?;
        Ok(Self { built, settings, man })
    }

    pub fn soname(&self) -> &str {
        &self.built.soname
    }

    pub fn add_site_file(&self, root: &Tree) -> Result<()> {
        root.write("etc/weftline.conf", self.settings.site_file())
    }

    pub fn add_run_time(&self, prefix: &Tree, layout: &Layout) -> Result<()> {
        let (Built { command, shared, soname, ucp, roctx, nccl, crates, .. }, lib) =
            (&self.built, layout.lib);
        let library =
            format!("{soname}.{}.{}", env!("CARGO_PKG_VERSION_MINOR"), env!("CARGO_PKG_VERSION_PATCH"));
        prefix.binary("bin/weftline", command)?;
        prefix.binary(&format!("{lib}/{library}"), shared)?;
        prefix.link(&format!("{lib}/{soname}"), &library)?;
        prefix.link(&format!("{lib}/libfabric/libweftline_fi.so"), &format!("../{soname}"))?;
        // Their SONAMEs are those of UCX's and AMD's libraries, so they stay out of the folders that ldconfig scans.
        prefix.binary(&format!("{lib}/weftline/libweftline_ucp.so"), ucp)?;
        prefix.binary(&format!("{lib}/weftline/libweftline_roctx.so"), roctx)?;
        prefix.binary(&format!("{lib}/libnccl-net-weftline.so"), nccl)?;
        prefix.link(&format!("{lib}/librccl-net-weftline.so"), "libnccl-net-weftline.so")?;

        for (shell, file) in [
            ("bash", "share/bash-completion/completions/weftline"),
            ("fish", "share/fish/vendor_completions.d/weftline.fish"),
            ("zsh", &format!("share/zsh/{}/_weftline", layout.zsh)),
        ] {
            prefix.write(file, shell::output(Command::new(command).args(["completions", shell]))?)?;
        }
        prefix.copy_into("share/man", &list(self.man.path(), "man[15]")?)?;
        prefix.add_manual(crates)
    }

    pub fn add_development(&self, prefix: &Tree, layout: &Layout) -> Result<()> {
        let lib = layout.lib;
        prefix.add_headers()?;
        prefix.link(&format!("{lib}/libweftline.so"), self.soname())?;
        prefix.binary(&format!("{lib}/libweftline.a"), &self.built.archive)?;

        let (pc_prefix, rpath) =
            if layout.is_system { ("/usr", "") } else { ("${pcfiledir}/../..", "-Wl,-rpath,${libdir} ") };
        let up = vec![".."; lib.split('/').count()].join("/");
        let values =
            [("PREFIX", pc_prefix), ("RPATH", rpath), ("LIB", lib), ("UP", &up), ("SONAME", self.soname())];
        for (folder, name) in [
            ("pkgconfig", "weftline.pc"),
            ("cmake/weftline", "weftline-config.cmake"),
            ("cmake/weftline", "weftline-config-version.cmake"),
        ] {
            prefix.write(&format!("{lib}/{folder}/{name}"), fill(name, &values)?)?;
        }

        prefix.copy_into("share/man", &[self.man.path().join("man3")])?;
        prefix.copy_into(&format!("{DOC}/api"), &list(&doxygen(), "html/*")?)?;
        prefix.copy_into(&format!("{DOC}/examples"), &list(shell::root(), "crates/*/examples/*.c*")?)
    }
}

impl Tree {
    pub fn under(&self, folder: &str) -> Self {
        Self(self.0.join(folder))
    }

    /// With the licences, ours and those of `crates`.
    pub fn add_manual(&self, crates: &BTreeSet<PathBuf>) -> Result<()> {
        for pattern in ["docs", "*.md"] {
            self.copy_into(&format!("{DOC}/manual"), &list(shell::root(), pattern)?)?;
        }
        self.copy_into(DOC, &list(shell::root(), "LICENSE-*")?)?;
        self.write(&format!("{DOC}/copyright"), notices::copyright(crates)?)
    }

    pub fn add_headers(&self) -> Result<()> {
        self.copy_into("include", &list(shell::root(), "crates/*/include/*.h")?)
    }

    fn folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.0.join(name);
        fs::create_dir_all(&folder)?;
        Ok(folder)
    }

    /// Makes the folder for a file.
    pub fn place(&self, file: &str) -> Result<PathBuf> {
        self.folder(file.rsplit_once('/').map_or("", |(folder, _)| folder))?;
        Ok(self.0.join(file))
    }

    pub fn write(&self, file: &str, text: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.place(file)?, text)?)
    }

    fn link(&self, file: &str, to: &str) -> Result<()> {
        Ok(symlink(to, self.place(file)?)?)
    }

    /// Functions keep their names, for profiles and backtraces.
    fn binary(&self, file: &str, from: &Path) -> Result<()> {
        let mut strip = Command::new("objcopy");
        strip.args(["--strip-debug", "--remove-section=.llvmbc", "--remove-section=.llvmcmd"]);
        shell::run(strip.arg(from).arg(self.place(file)?))
    }

    fn copy_into(&self, folder: &str, files: &[PathBuf]) -> Result<()> {
        let folder = self.folder(folder)?;
        if files.is_empty() {
            Ok(())
        } else {
            shell::run(Command::new("cp").arg("-r").args(files).arg(folder))
        }
    }

    /// Gives the files the usual modes, whatever the builder's umask.
    pub fn finish(&self) -> Result<()> {
        shell::run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&self.0))
    }
}

/// `packaging/NAME.in`, with each `@WORD@` replaced.
pub fn fill(name: &str, values: &[(&str, &str)]) -> Result<String> {
    let template = fs::read_to_string(shell::root().join(format!("packaging/{name}.in")))?;
    let values = values.iter().chain(&[("VERSION", VERSION)]);
    Ok(values.fold(template, |text, (word, value)| text.replace(&format!("@{word}@"), value)))
}

fn doxygen() -> PathBuf {
    shell::root().join("target/doxygen")
}

fn list(folder: &Path, pattern: &str) -> Result<Vec<PathBuf>> {
    let folder = glob::Pattern::escape(folder.to_str().context("a folder's name is not UTF-8")?);
    Ok(glob::glob(&format!("{folder}/{pattern}"))?.collect::<Result<_, _>>()?)
}
