//! Opens optional shared libraries at run time.

use std::path::{Path, PathBuf};

use weftline_sys::library::SharedLibrary;

use crate::{Unavailable, Wanted};

/// How to find one optional library.
#[derive(Clone, Copy, Debug)]
pub struct LibrarySpec {
    /// The setting that governs it, such as `WEFTLINE_VERBS`.
    pub variable: &'static str,
    /// Its versioned file names, best first, such as `libibverbs.so.1`.
    pub names: &'static [&'static str],
    /// How to get it, such as `install rdma-core`.
    pub remedy: &'static str,
}

/// An open shared library. It is never unloaded, so its symbols outlive this value.
#[derive(Debug)]
pub struct Library {
    handle: SharedLibrary,
    path: PathBuf,
    remedy: &'static str,
}

impl Library {
    /// Opens the library from where `wanted` allows, keeping its symbols out of the global scope.
    ///
    /// # Errors
    /// It is switched off, missing or broken. [`Wanted::is_required`] says whether that is fatal.
    pub fn open(spec: &LibrarySpec, wanted: &Wanted) -> Result<Self, Unavailable> {
        let LibrarySpec { variable, names, remedy } = *spec;
        if names.iter().all(|name| name.contains(".so")) {
            Unavailable::unless_linux()?;
        }
        let candidates = match wanted {
            Wanted::No => {
                return Err(Unavailable::switched_off(format!("{variable}=no"), format!("unset {variable}")));
            }
            Wanted::Guess | Wanted::Yes => names.iter().map(PathBuf::from).collect(),
            Wanted::Dir(dir) => files_under(dir, spec)?,
        };
        let mut failures = Vec::new();
        for path in candidates {
            match Self::open_file(&path, remedy) {
                Ok(library) => return Ok(library),
                Err(why) => failures.push(why.reason),
            }
        }
        Err(Unavailable::absent(failures.join("; "), format!("{remedy}, or set {variable} to its directory")))
    }

    /// Opens one file, or else the system's library of this name if it has no slash.
    ///
    /// # Errors
    /// It is missing or broken.
    pub fn open_file(path: &Path, remedy: &'static str) -> Result<Self, Unavailable> {
        // SAFETY: opening runs the library's initialisers. It is a driver that the system or
        // the user named, trusted as one linked at build time would be.
        match unsafe { SharedLibrary::open(path) } {
            Ok(handle) => Ok(Self { handle, path: path.into(), remedy }),
            Err(error) => Err(Unavailable::absent(error.to_string(), remedy)),
        }
    }

    /// The name or path by which it was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Looks up a function or the address of a variable.
    ///
    /// # Safety
    /// `T` must be the symbol's true type: an `extern "C"` function pointer or a raw pointer.
    ///
    /// # Errors
    /// The library has no such symbol.
    pub unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<T, Unavailable> {
        // SAFETY: the caller vouches for `T`.
        let found = unsafe { self.handle.symbol(name) };
        found.ok_or_else(|| {
            let reason = format!("{} has no symbol {name}, so it may be too old", self.path.display());
            Unavailable::absent(reason, self.remedy)
        })
    }
}

/// The library's files in the usual places under an installation directory.
fn files_under(dir: &Path, spec: &LibrarySpec) -> Result<Vec<PathBuf>, Unavailable> {
    let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let folders = [dir.join("lib64"), dir.join("lib"), dir.join(&multiarch), dir.to_owned()];
    let files = folders.iter().flat_map(|folder| spec.names.iter().map(|name| folder.join(name)));
    let found: Vec<_> = files.filter(|file| file.exists()).collect();
    if found.is_empty() {
        return Err(Unavailable::absent(
            format!("no {} in {} or its lib64, lib or {multiarch}", spec.names.join(" or "), dir.display()),
            format!("correct {}, or set it to yes for the system's copy", spec.variable),
        ));
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const MATHS: LibrarySpec = LibrarySpec {
        variable: "WEFTLINE_MATHS",
        names: &["libabsent.so.9", "libm.so.6"],
        remedy: "install a C library",
    };

    #[test]
    fn symbol_of_a_later_name_outlives_the_library_value() {
        let library = Library::open(&MATHS, &Wanted::Guess).unwrap();
        // SAFETY: this is the signature of C's `cbrt`.
        let cube_root = unsafe { library.symbol::<extern "C" fn(f64) -> f64>("cbrt") }.unwrap();
        // SAFETY: the symbol does not exist.
        let missing = unsafe { library.symbol::<*const u8>("no_such_call") }.unwrap_err();
        let _ = { library };
        assert_eq!(cube_root(8.0), 2.0);
        assert!(missing.reason.contains("libm.so.6 has no symbol no_such_call"), "{missing}");
    }

    #[test]
    fn no_switches_off_a_library_that_is_present() {
        let why = Library::open(&MATHS, &Wanted::No).unwrap_err();
        assert!(why.switched_off);
        assert_eq!(why.to_string(), "WEFTLINE_MATHS=no; unset WEFTLINE_MATHS");
    }

    #[test]
    fn absence_gives_the_loaders_reason() {
        let why =
            Library::open(&LibrarySpec { names: &["libabsent.so.9"], ..MATHS }, &Wanted::Yes).unwrap_err();
        assert!(!why.switched_off);
        assert!(why.reason.contains("libabsent.so.9: cannot open"), "{why}");
    }

    #[test]
    fn directory_never_falls_back_to_the_system() {
        let dir = tempfile::tempdir().unwrap();
        let wanted = Wanted::Dir(dir.path().into());
        assert!(Library::open(&MATHS, &wanted).unwrap_err().reason.starts_with("no libabsent.so.9 or libm"));

        fs::create_dir(dir.path().join("lib64")).unwrap();
        fs::write(dir.path().join("lib64/libm.so.6"), "not a library").unwrap();
        assert!(Library::open(&MATHS, &wanted).unwrap_err().reason.contains("lib64/libm.so.6"));
    }

    #[test]
    fn directory_supplies_the_library() {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let loaded = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
        let dir = tempfile::tempdir().unwrap();
        let link = dir.path().join("lib/libabsent.so.9");
        fs::create_dir(dir.path().join("lib")).unwrap();
        std::os::unix::fs::symlink(loaded, &link).unwrap();
        assert_eq!(Library::open(&MATHS, &Wanted::Dir(dir.path().into())).unwrap().path(), link);
    }
}
