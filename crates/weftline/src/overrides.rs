//! Settings that a program passes as text, from a language that has no [`Config`].

use std::ffi::OsString;

use crate::{Config, Error, Result};

impl Config {
    /// The environment's settings, overridden by these pairs of name and value. A name is a
    /// variable's or a field's: `WEFTLINE_LINKS` or `links`.
    ///
    /// # Errors
    /// A value cannot be used, or one of these names is not a setting.
    pub fn from_env_and<'a>(overrides: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let variable = |(name, value): (&str, &str)| {
            let name = name.trim().to_ascii_uppercase();
            (
                OsString::from(format!("WEFTLINE_{}", name.trim_start_matches("WEFTLINE_"))),
                OsString::from(value),
            )
        };
        let overrides: Vec<_> = overrides.into_iter().map(variable).collect();
        if overrides.is_empty() {
            return Ok(Self::from_env()?);
        }
        if let Some(unknown) = Self::from_vars(overrides.iter().cloned())?.warnings().first() {
            return Err(Error::Invalid(unknown.replace(" and is ignored", "")));
        }
        let mut all: Vec<_> = std::env::vars_os().collect();
        all.retain(|(name, _)| overrides.iter().all(|(overridden, _)| overridden != name));
        Ok(Self::from_site_and(all.into_iter().chain(overrides))?)
    }
}
