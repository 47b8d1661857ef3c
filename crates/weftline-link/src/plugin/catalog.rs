//! Finds plug-ins in the user's directories, and keeps those that this process has loaded.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use weftline_probe::{Library, Unavailable};

use super::calls::{Calls, Instance};
use crate::{LinkId, plugin_names};

pub const NAME_BYTES: usize = 16;
/// They take the link numbers that no built-in link has, in the order of loading.
pub(crate) const MAX_PLUGINS: usize = LinkId::PLUGINS.end - LinkId::PLUGINS.start;
const _: () = assert!(MAX_PLUGINS <= plugin_names::CAPACITY);

/// What stands for a plug-in's name in a handshake, since its number differs between processes.
pub(crate) type Tag = [u8; 3];

static LOADED: [OnceLock<Loaded>; MAX_PLUGINS] = [const { OnceLock::new() }; MAX_PLUGINS];

pub(super) struct Loaded {
    pub link: LinkId,
    pub plugin: Plugin,
    pub calls: Calls,
    tag: Tag,
}

/// A file that is named as a loadable link.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plugin {
    /// The link's name, as in `WEFTLINE_LINKS`.
    pub name: String,
    /// `libweftline-link-NAME.so`, in its directory.
    pub file: PathBuf,
}

impl Plugin {
    /// The plug-ins in these directories, none of which is loaded. Of two with one name, the first counts.
    pub fn find(directories: &[PathBuf]) -> Vec<Self> {
        let entries = directories.iter().flat_map(fs::read_dir).flatten().flatten();
        let mut found: Vec<_> = entries.filter_map(|entry| Self::named_by(&entry.path())).collect();
        found.sort_by(|a, b| a.name.cmp(&b.name));
        found.dedup_by(|later, first| later.name == first.name);
        found
    }

    fn named_by(file: &Path) -> Option<Self> {
        let name = file
            .file_name()?
            .to_str()?
            .strip_prefix("libweftline-link-")?
            .strip_suffix(std::env::consts::DLL_SUFFIX)?;
        Some(Self { name: name.into(), file: file.into() })
    }

    /// Loads and opens it, and returns what it says of itself.
    ///
    /// # Errors
    /// It is refused, or finds that it cannot work here.
    pub fn check(&self) -> Result<String, Unavailable> {
        let calls = &self.load()?.calls;
        Instance::open(calls).map_err(|why| Unavailable::absent(why, "see the plug-in's own manual"))?;
        Ok(format!("{}\nfrom {}", calls.description(), self.file.display()))
    }

    pub(super) fn load(&self) -> Result<&'static Loaded, Unavailable> {
        static LOADING: Mutex<()> = Mutex::new(());
        let _alone = LOADING.lock().unwrap_or_else(PoisonError::into_inner);
        let refuse = |fault: String, remedy: &str| {
            Err(Unavailable::absent(format!("{} {fault}", self.file.display()), remedy))
        };
        let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"_-".contains(&byte);
        if !(1..=NAME_BYTES).contains(&self.name.len()) || !self.name.bytes().all(is_plain) {
            let fault = format!("has a link name that is not 1 to {NAME_BYTES} of a-z, 0-9, _ and -");
            return refuse(fault, "rename it");
        } else if ["all", LinkId::OFI.name(), LinkId::ND.name()]
            .iter()
            .chain(&LinkId::FIRST_NAMES)
            .any(|taken| *taken == self.name)
        {
            return refuse(format!("has the name {}, which is taken", self.name), "rename it");
        }
        let tag = *blake3::hash(self.name.as_bytes()).as_bytes().first_chunk().expect("a hash is longer");
        if let Some(twin) = loaded().find(|loaded| loaded.tag == tag) {
            return match twin.plugin == *self {
                true => Ok(twin),
                false => refuse(format!("clashes with {}", twin.plugin.file.display()), "rename one"),
            };
        }
        let place = loaded().count();
        let Some(link) = links().nth(place) else {
            let fault = format!("is one more than the {MAX_PLUGINS} plug-ins that a process can load");
            return refuse(fault, "choose among them with WEFTLINE_LINKS");
        };
        let calls = Calls::of(&Library::open_file(&self.file, "rebuild or remove it")?)?;
        plugin_names::set(place, &self.name);
        Ok(LOADED[place].get_or_init(|| Loaded { link, plugin: self.clone(), calls, tag }))
    }
}

fn loaded() -> impl Iterator<Item = &'static Loaded> {
    LOADED.iter().map_while(OnceLock::get)
}

/// The number that each plug-in would have.
pub(crate) fn links() -> impl Iterator<Item = LinkId> {
    LinkId::PLUGINS.map_while(LinkId::from_index)
}

/// Zeros, for a link that is no plug-in.
pub(crate) fn tag_of(link: LinkId) -> Tag {
    loaded().find(|loaded| loaded.link == link).map_or([0; 3], |loaded| loaded.tag)
}

/// Our number for a link that a peer gives this number and tag, unless it is a plug-in that we lack.
pub(crate) fn translate(theirs: LinkId, tag: Tag) -> Option<LinkId> {
    if !LinkId::PLUGINS.contains(&theirs.index()) {
        return Some(theirs);
    }
    loaded().find(|loaded| loaded.tag == tag).map(|loaded| loaded.link)
}
