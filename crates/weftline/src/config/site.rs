//! The site's defaults: a file of `NAME=value` lines, which the environment overrides.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::{BadValue, Config, ConfigError, PREFIX, TABLE, unknown_variable};

pub const VARIABLE: &str = "WEFTLINE_SITE_FILE";
const MOST_BYTES: u64 = 1 << 20;

struct Line {
    number: usize,
    value: String,
}

impl Config {
    /// As [`from_vars`](Self::from_vars), but the site's file gives what `vars` leave unset.
    pub(crate) fn from_site_and(
        vars: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Self, ConfigError> {
        let mut vars: Vec<_> = vars.filter(|(_, value)| !value.to_string_lossy().trim().is_empty()).collect();
        let named = vars.iter().filter(|(name, _)| name == VARIABLE).cloned();
        let Some(file) = Self::from_vars(named)?.site_file else { return Self::from_vars(vars) };
        let refusal =
            |problem| ConfigError { variable: VARIABLE, value: file.display().to_string(), problem };
        let text = read(&file).map_err(|error| {
            refusal(BadValue::new(format!("cannot read it: {}", weftline_link::explain(&error))))
        })?;
        let mut lines = parse(&text).map_err(refusal)?;
        let place = |line: &Line| format!("{}, line {}", file.display(), line.number);

        let mut warnings = Vec::new();
        lines.retain(|name, line| {
            let is_setting = name != VARIABLE && TABLE.iter().any(|entry| entry.variable == name);
            if !is_setting {
                warnings.push(format!("{}: {}", place(line), why_ignored(name)));
            }
            is_setting && vars.iter().all(|(set, _)| set != name.as_str())
        });
        vars.extend(lines.iter().map(|(name, line)| (name.into(), line.value.as_str().into())));
        let mut config = Self::from_vars(vars).map_err(|mut error| {
            if let Some(line) = lines.get(error.variable) {
                error.problem = BadValue::new(format!("{} (set in {})", error.problem, place(line)));
            }
            error
        })?;
        config.warnings.extend(warnings);
        Ok(config)
    }
}

fn why_ignored(name: &str) -> String {
    if !name.starts_with(PREFIX) {
        return format!("{name} is ignored, as it does not start with {PREFIX}");
    }
    let unknown = unknown_variable(name).filter(|_| name != VARIABLE);
    unknown.unwrap_or_else(|| format!("{name} is ignored, as it is read only from the environment"))
}

pub fn default_file() -> PathBuf {
    weftline_sys::file::site_path("weftline.conf")
}

/// Only the default file may be missing.
fn read(file: &Path) -> io::Result<String> {
    let is_default = file == default_file();
    let opened = match if is_default { weftline_sys::file::open_site_file(file) } else { File::open(file) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound && is_default => {
            return Ok(String::new());
        }
        opened => opened?,
    };
    let mut bytes = Vec::new();
    if opened.take(MOST_BYTES + 1).read_to_end(&mut bytes)? as u64 > MOST_BYTES {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    // A comment may be in any encoding.
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The last line for each name.
fn parse(text: &str) -> Result<BTreeMap<String, Line>, BadValue> {
    let mut lines = BTreeMap::new();
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    for (number, line) in (1..).zip(text.split(['\n', '\r']).map(str::trim)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (name, value) =
            assignment(line).map_err(|problem| BadValue::new(format!("line {number} {problem}")))?;
        lines.insert(name.to_ascii_uppercase(), Line { number, value: value.into() });
    }
    Ok(lines)
}

/// Takes what a shell's script would have: `export`, quotes, and a comment after a space.
fn assignment(line: &str) -> Result<(&str, &str), &'static str> {
    let is_name =
        |name: &str| !name.is_empty() && name.chars().all(|c| c == '_' || c.is_ascii_alphanumeric());
    let parts = line.strip_prefix("export ").unwrap_or(line).split_once('=');
    let (name, rest) = parts.filter(|(name, _)| is_name(name.trim())).ok_or("is not NAME=value")?;
    let value = match rest.trim_start().split_at_checked(1) {
        Some((quote @ ("\"" | "'"), quoted)) => {
            let (value, after) = quoted.split_once(quote).ok_or("has no closing quote")?;
            let is_end = after.trim_start().chars().next().is_none_or(|next| next == '#');
            is_end.then_some(value).ok_or("goes on after its closing quote")?
        }
        _ => {
            let comment = rest.match_indices('#').find(|(at, _)| rest[..*at].ends_with(char::is_whitespace));
            comment.map_or(rest, |(at, _)| &rest[..at])
        }
    };
    if value.contains(char::REPLACEMENT_CHARACTER) {
        Err("is not valid UTF-8")
    } else {
        Ok((name.trim(), value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Messages call the file `FILE`.
    fn load(text: &[u8], vars: &[(&str, &str)]) -> Result<Config, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let path = file.path().to_str().unwrap();
        let named = vars.iter().all(|(name, _)| *name != VARIABLE).then_some((VARIABLE, path));
        let vars = vars.iter().copied().chain(named).map(|(name, value)| (name.into(), value.into()));
        let mut config =
            Config::from_site_and(vars).map_err(|error| error.to_string().replace(path, "FILE"))?;
        config.warnings.iter_mut().for_each(|warning| *warning = warning.replace(path, "FILE"));
        Ok(config)
    }

    #[test]
    fn lines_are_read_as_people_type_them() {
        let text = b"\xef\xbb\xbf# caf\xe9\r weftline_links = TCP, shm # no RDMA\r\nWEFTLINE_PORTS=1\n\
            export WEFTLINE_PORTS='7000' # later\nWEFTLINE_KEY_FILE=\"/a #b\"\nWEFTLINE_SOCKET_DIR=/a#b\n\
            WEFTLINE_SPIN= # unset";
        let config = load(text, &[]).unwrap();
        assert_eq!(config.links.unwrap(), ["tcp", "shm"]);
        assert_eq!(config.ports, Some(7000..=7000));
        assert_eq!((config.key_file, config.socket_dir), (Some("/a #b".into()), Some("/a#b".into())));
        assert_eq!((config.spin, config.warnings.len()), (Config::default().spin, 0));
    }

    #[test]
    fn environment_overrides_the_file_unless_it_is_empty() {
        let text = b"WEFTLINE_LINKS=pigeon\nWEFTLINE_STATS=yes";
        let config = load(text, &[("WEFTLINE_LINKS", "all"), ("WEFTLINE_STATS", " ")]).unwrap();
        assert_eq!((config.links, config.stats), (None, true));
        assert!(!load(text, &[(VARIABLE, "None")]).unwrap().stats);
    }

    #[test]
    fn faults_name_the_file_and_the_line() {
        for (text, ending) in [
            (&b"\r\nWEFTLINE_LINKS=tpc"[..], "did you mean tcp? (set in FILE, line 2)"),
            (b"[site]", "WEFTLINE_SITE_FILE=\"FILE\": line 1 is not NAME=value"),
            (b"WEFTLINE_LINKS=\"tcp", "line 1 has no closing quote"),
            (b"WEFTLINE_LINKS='tcp',shm", "line 1 goes on after its closing quote"),
            (b"WEFTLINE_KEY_FILE=\xff", "line 1 is not valid UTF-8"),
        ] {
            let error = load(text, &[]).unwrap_err();
            assert!(error.ends_with(ending), "{error}");
        }
        assert!(load(b"", &[(VARIABLE, "/no/such/file")]).unwrap_err().contains("No such file"));
        assert!(load(b"", &[(VARIABLE, "/dev/zero")]).unwrap_err().ends_with("larger than 1 MiB"));
    }

    #[test]
    fn other_names_draw_a_warning() {
        let config = load(b"FI_PROVIDER=x\nWEFTLINE_LINK=tcp\nWEFTLINE_SITE_FILE=none", &[]).unwrap();
        assert_eq!(
            config.warnings,
            [
                "FILE, line 1: FI_PROVIDER is ignored, as it does not start with WEFTLINE_",
                "FILE, line 2: WEFTLINE_LINK is not a setting and is ignored; did you mean WEFTLINE_LINKS?",
                "FILE, line 3: WEFTLINE_SITE_FILE is ignored, as it is read only from the environment",
            ]
        );
    }
}
