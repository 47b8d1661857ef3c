//! Readers and printers for each kind of value that a setting takes.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::{BadValue, Bytes, Time, Wanted};

/// The words that a setting takes. A value is shown as its first word.
pub struct Choices<T: 'static>(pub &'static [(&'static str, T)]);

pub const SWITCH: Choices<bool> = Choices(&[
    ("yes", true),
    ("no", false),
    ("on", true),
    ("off", false),
    ("true", true),
    ("false", false),
    ("1", true),
    ("0", false),
]);

impl<T: Copy + PartialEq> Choices<T> {
    pub fn parse(&self, text: &str) -> Result<T, BadValue> {
        let found = self.0.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        found.map(|(_, value)| *value).ok_or_else(|| not_one_of(text, self.0.iter().map(|(word, _)| *word)))
    }

    pub fn show(&self, value: &T) -> &'static str {
        self.0.iter().find(|(_, choice)| choice == value).expect("every value has a word").0
    }
}

fn not_one_of<'a>(typed: &str, words: impl Iterator<Item = &'a str>) -> BadValue {
    let words: Vec<_> = words.collect();
    BadValue::new(format!("{typed:?} is not one of {}", words.join(", "))).suggest(typed, words)
}

/// `None` if the text is `word`, else what `parse` makes of it.
pub fn unless<T>(
    word: &str,
    text: &str,
    parse: impl FnOnce(&str) -> Result<T, BadValue>,
) -> Result<Option<T>, BadValue> {
    if text.eq_ignore_ascii_case(word) {
        return Ok(None);
    }
    parse(text).map(Some).map_err(|problem| problem.suggest(text, [word]))
}

pub fn show_or(word: &str, value: Option<impl Display>) -> String {
    value.map_or_else(|| word.into(), |value| value.to_string())
}

pub fn show_list_or(word: &str, items: impl Iterator<Item = String>) -> String {
    show_or(word, items.reduce(|list, item| format!("{list},{item}")))
}

/// The distinct items of a list that commas or spaces divide.
pub fn list<T: PartialEq>(
    text: &str,
    parse: impl Fn(&str) -> Result<T, BadValue>,
) -> Result<Vec<T>, BadValue> {
    separated(text, |c| c == ',' || c.is_whitespace(), parse)
}

/// The same for names of interfaces, which on Windows may have spaces, as in `Ethernet 2`.
pub fn names<T: PartialEq>(
    text: &str,
    parse: impl Fn(&str) -> Result<T, BadValue>,
) -> Result<Vec<T>, BadValue> {
    separated(text, |c| c == ',' || (c.is_whitespace() && weftline_sys::IS_LINUX), parse)
}

fn separated<T: PartialEq>(
    text: &str,
    separates: fn(char) -> bool,
    parse: impl Fn(&str) -> Result<T, BadValue>,
) -> Result<Vec<T>, BadValue> {
    let mut items = Vec::new();
    for word in text.split(separates).map(str::trim).filter(|word| !word.is_empty()) {
        let item = parse(word)?;
        if !items.contains(&item) {
            items.push(item);
        }
    }
    if items.is_empty() { Err(BadValue::new("the list is empty")) } else { Ok(items) }
}

pub fn links(text: &str, names: &[String]) -> Result<Option<Vec<String>>, BadValue> {
    let link = |word: &str| {
        let name = word.to_ascii_lowercase();
        if names.contains(&name) { Ok(name) } else { Err(not_one_of(word, names.iter().map(String::as_str))) }
    };
    unless("all", text, |text| list(text, link))
}

pub fn interfaces(text: &str) -> Result<Vec<String>, BadValue> {
    let pattern = |word: &str| {
        weftline_probe::check_interface_pattern(word).map(|()| word.into()).map_err(BadValue::new)
    };
    Ok(unless("all", text, |text| names(text, pattern))?.unwrap_or_default())
}

pub fn ports(text: &str) -> Result<RangeInclusive<u16>, BadValue> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(BadValue::new("expected a port from 1 to 65535, or a rising range such as 7000-7100")),
    }
}

pub fn show_ports(ports: &RangeInclusive<u16>) -> String {
    format!("{}-{}", ports.start(), ports.end())
}

pub fn advertised(text: &str) -> Result<Vec<(IpAddr, Option<u16>)>, BadValue> {
    Ok(unless("auto", text, |text| list(text, way_in))?.unwrap_or_default())
}

fn way_in(word: &str) -> Result<(IpAddr, Option<u16>), BadValue> {
    let bare = word.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(word);
    let (ip, port) = match (bare.parse(), word.parse::<SocketAddr>()) {
        (Ok(ip), _) => (ip, None),
        (_, Ok(socket)) => (socket.ip(), Some(socket.port())),
        _ => return Err(BadValue::new(format!("{word:?} is not an IP address, `ip:port` or `[ipv6]:port`"))),
    };
    if IpAddr::is_unspecified(&ip) || ip.is_multicast() || port == Some(0) {
        return Err(BadValue::new(format!("no peer can connect to {word}")));
    }
    Ok((ip, port))
}

pub fn show_advertised(&(ip, port): &(IpAddr, Option<u16>)) -> String {
    port.map_or_else(|| ip.to_string(), |port| SocketAddr::new(ip, port).to_string())
}

pub fn path(text: &str) -> Result<PathBuf, BadValue> {
    if text.is_empty() { Err(BadValue::new("the path is empty")) } else { Ok(text.into()) }
}

pub fn time(text: &str) -> Result<Duration, BadValue> {
    text.parse().map(|Time(time)| time)
}

/// A time, or a bare number of seconds.
pub fn timeout(text: &str) -> Result<Duration, BadValue> {
    if text.parse::<f64>().is_ok() { time(&format!("{text}s")) } else { time(text) }
}

pub fn positive_timeout(text: &str) -> Result<Duration, BadValue> {
    Some(timeout(text)?).filter(|time| !time.is_zero()).ok_or_else(|| BadValue::new("must be more than zero"))
}

pub fn bytes_within(text: &str, range: RangeInclusive<usize>) -> Result<usize, BadValue> {
    let Bytes(bytes) = text.parse()?;
    if !range.contains(&bytes) {
        return Err(BadValue::new(format!(
            "must be from {} to {}",
            Bytes(*range.start()),
            Bytes(*range.end())
        )));
    }
    Ok(bytes)
}

pub fn wanted(text: &str) -> Result<Wanted, BadValue> {
    text.parse::<Wanted>()
        .map_err(|error| BadValue::new(error.to_string()).suggest(text, ["yes", "no", "guess"]))
}
