//! The setting that names directories of loadable links, and the links that it adds.

use std::path::PathBuf;

use super::{BadValue, Config, LINKS, Plugin, values};

impl Config {
    /// The loadable links in [`plugin_path`](Self::plugin_path). This loads none of them.
    pub fn plugins(&self) -> Vec<Plugin> {
        Plugin::find(&self.plugin_path)
    }

    /// Every name that [`links`](Self::links) takes: the built-in links, and then the plug-ins.
    pub fn link_names(&self) -> Vec<String> {
        let plugins = self.plugins().into_iter().map(|plugin| plugin.name);
        let plugins = plugins.filter(|name| !LINKS.contains(&name.as_str()));
        LINKS.iter().map(|&name| name.into()).chain(plugins).collect()
    }
}

/// An empty entry, as `$UNSET:/opt/links` leaves, is skipped: it never means the current directory.
pub fn directories(text: &str) -> Result<Vec<PathBuf>, BadValue> {
    let directory = |entry: PathBuf| {
        let readable = std::fs::read_dir(&entry).and_then(|_| std::path::absolute(&entry));
        readable.map_err(|error| BadValue::new(format!("cannot read the directory {entry:?}: {error}")))
    };
    let all = |text: &str| std::env::split_paths(text).filter(|entry| entry != "").map(directory).collect();
    Ok(values::unless("none", text, all)?.unwrap_or_default())
}

pub fn show_directories(directories: &[PathBuf]) -> String {
    let joined = std::env::join_paths(directories).ok().filter(|joined| !joined.is_empty());
    values::show_or("none", joined.map(|joined| joined.display().to_string()))
}
