//! Whether the user wants an optional part, and why a part cannot be used.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

/// The user's wish for an optional part: `yes`, `no`, `guess` or a directory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Wanted {
    /// Use it if it works.
    #[default]
    Guess,
    /// Its absence is an error.
    Yes,
    /// Never touch it.
    No,
    /// As `Yes`, and look in this directory alone.
    Dir(PathBuf),
}

impl Wanted {
    /// Whether the part's absence is an error.
    pub fn is_required(&self) -> bool {
        matches!(self, Self::Yes | Self::Dir(_))
    }
}

/// Text that is not a [`Wanted`].
#[derive(Debug, thiserror::Error)]
#[error("expected yes, no, guess or a directory (a path with a `/` in it)")]
pub struct BadWanted;

impl FromStr for Wanted {
    type Err = BadWanted;

    fn from_str(text: &str) -> Result<Self, BadWanted> {
        let text = text.trim();
        match text.to_ascii_lowercase().as_str() {
            "guess" | "auto" => Ok(Self::Guess),
            "yes" | "y" | "on" | "true" | "1" => Ok(Self::Yes),
            "no" | "n" | "off" | "false" | "0" => Ok(Self::No),
            // Without the slash, a misspelt `yes` would pass for a directory.
            _ if text.contains('/') => Ok(Self::Dir(text.into())),
            _ => Err(BadWanted),
        }
    }
}

impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Guess => f.write_str("guess"),
            Self::Yes => f.write_str("yes"),
            Self::No => f.write_str("no"),
            Self::Dir(dir) => dir.display().fmt(f),
        }
    }
}

/// Why a part cannot be used, and what would change that.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}; {remedy}")]
#[non_exhaustive]
pub struct Unavailable {
    /// True if a setting turned the part off; false if the machine lacks it.
    pub switched_off: bool,
    /// What was seen.
    pub reason: String,
    /// What the user can do about it.
    pub remedy: String,
}

impl Unavailable {
    /// The machine lacks the part.
    pub fn absent(reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { switched_off: false, reason: reason.into(), remedy: remedy.into() }
    }

    /// Fails, for a part that only Linux has, on any other system.
    pub fn unless_linux() -> Result<(), Self> {
        weftline_sys::IS_LINUX
            .then_some(())
            .ok_or_else(|| Self::absent("it is for Linux alone", "run on Linux"))
    }

    /// A setting turned the part off.
    pub fn switched_off(reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { switched_off: true, ..Self::absent(reason, remedy) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_ignore_case_and_space_but_directories_keep_their_case() {
        assert_eq!(" YES\r\n".parse::<Wanted>().unwrap(), Wanted::Yes);
        assert_eq!("Off".parse::<Wanted>().unwrap(), Wanted::No);
        assert_eq!("/opt/CUDA ".parse::<Wanted>().unwrap(), Wanted::Dir("/opt/CUDA".into()));
    }

    #[test]
    fn misspelt_word_is_not_a_directory() {
        assert!("yse".parse::<Wanted>().is_err());
    }
}
