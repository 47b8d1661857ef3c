//! The settings of the RDMA links: how they are read, and what they become.

use weftline_link::LinkId;
use weftline_link::rdma::{self, GpuDirect, OnDemand, RdmaReport, ServiceLevel, Settings, VerbsConnect};

use super::values::{self, Choices};
use super::{BadValue, Bytes, Config, Progress, Wanted};

pub const CONNECT: Choices<VerbsConnect> = Choices(&[
    ("auto", VerbsConnect::Auto),
    ("oob", VerbsConnect::OutOfBand),
    ("xrc", VerbsConnect::Xrc),
    ("rdmacm", VerbsConnect::Rdmacm),
]);
pub const ON_DEMAND: Choices<OnDemand> =
    Choices(&[("auto", OnDemand::Auto), ("always", OnDemand::Always), ("never", OnDemand::Never)]);
pub const GPU_DIRECT: Choices<GpuDirect> =
    Choices(&[("near", GpuDirect::Near), ("always", GpuDirect::Always), ("never", GpuDirect::Never)]);

impl Config {
    /// This host's RDMA ports, as an endpoint with these settings would find them.
    pub fn rdma_report(&self) -> RdmaReport {
        rdma::report(&if LinkId::RDMA == LinkId::ND { self.nd_settings() } else { self.verbs_settings() })
    }

    /// Windows does not tell a process what it unmaps, so there is nothing to watch.
    pub(crate) fn nd_settings(&self) -> Settings {
        Settings {
            library: self.wanted_for("nd", &Wanted::Guess),
            ports: self.verbs_devices.clone(),
            cache_bytes: self.verbs_cache,
            may_watch: false,
            ..Settings::default()
        }
    }

    pub(crate) fn verbs_settings(&self) -> Settings {
        Settings {
            library: self.wanted_for("verbs", &self.verbs),
            rdmacm: self.rdmacm.clone(),
            ports: self.verbs_devices.clone(),
            connect: self.verbs_connect,
            gid_index: self.verbs_gid_index,
            mtu: self.verbs_mtu,
            partition_key: self.verbs_pkey,
            traffic_class: self.verbs_traffic_class,
            service_level: self.verbs_service_level,
            on_demand: self.verbs_on_demand,
            cache_bytes: self.verbs_cache,
            may_watch: self.progress != Progress::Manual,
            ack_timeout: self.verbs_ack_timeout,
            gpu_direct: self.verbs_gpu_direct,
        }
    }
}

/// A decimal number, or a hexadecimal one after `0x`.
fn number(text: &str, least: u16, most: u16) -> Result<u16, BadValue> {
    let lower = text.to_ascii_lowercase();
    let number =
        lower.strip_prefix("0x").map_or_else(|| lower.parse(), |digits| u16::from_str_radix(digits, 16));
    let number = number.ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| BadValue::new(format!("expected a number from {least} to {most}")))
}

pub fn byte(text: &str) -> Result<u8, BadValue> {
    number(text, 0, 255).map(|number| number as u8)
}

pub fn devices(text: &str) -> Result<Vec<(String, Option<u8>)>, BadValue> {
    let device = |word: &str| match word.split_once(':') {
        None => Ok((word.into(), None)),
        Some((name, port)) => match port.parse() {
            Ok(port @ 1..) if !name.is_empty() => Ok((name.into(), Some(port))),
            _ => Err(BadValue::new(format!("{word:?} is not a device or `device:port`, with a port from 1"))),
        },
    };
    Ok(values::unless("all", text, |text| values::names(text, device))?.unwrap_or_default())
}

pub fn show_device((name, port): &(String, Option<u8>)) -> String {
    port.map_or_else(|| name.clone(), |port| format!("{name}:{port}"))
}

pub fn mtu(text: &str) -> Result<u32, BadValue> {
    match text.parse()? {
        Bytes(bytes @ (256 | 512 | 1024 | 2048 | 4096)) => Ok(bytes as u32),
        _ => Err(BadValue::new("expected 256, 512, 1024, 2048 or 4096")),
    }
}

pub fn partition_key(text: &str) -> Result<u16, BadValue> {
    let key = number(text, 1, u16::MAX).ok().filter(|key| key & 0x7fff != 0);
    key.ok_or_else(|| BadValue::new("expected a key such as 0x8001, whose low 15 bits are not all zero"))
}

pub fn service_level(text: &str) -> Result<ServiceLevel, BadValue> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(ServiceLevel::Auto),
        "path" => Ok(ServiceLevel::PathRecord),
        _ => number(text, 0, 15).map(|level| ServiceLevel::Fixed(level as u8)).map_err(|_| {
            BadValue::new("expected auto, path or a number from 0 to 15").suggest(text, ["auto", "path"])
        }),
    }
}

pub fn show_service_level(level: &ServiceLevel) -> String {
    match level {
        ServiceLevel::Fixed(level) => level.to_string(),
        ServiceLevel::PathRecord => "path".into(),
        _ => "auto".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_reach_the_link_and_read_back() {
        let config = Config::from_vars([
            ("WEFTLINE_VERBS_DEVICES", "mlx5_0:2, mlx5_1"),
            ("WEFTLINE_VERBS_CONNECT", "XRC"),
            ("WEFTLINE_VERBS_GID_INDEX", "3"),
            ("WEFTLINE_VERBS_MTU", "2k"),
            ("WEFTLINE_VERBS_PKEY", "0X80aB"),
            ("WEFTLINE_VERBS_TRAFFIC_CLASS", "0x6a"),
            ("WEFTLINE_VERBS_SERVICE_LEVEL", "Path"),
            ("WEFTLINE_VERBS_ON_DEMAND", "never"),
            ("WEFTLINE_VERBS_CACHE", "1m"),
            ("WEFTLINE_VERBS_ACK_TIMEOUT", "4 s"),
            ("WEFTLINE_VERBS_GPU_DIRECT", "Always"),
        ]);
        let config = config.unwrap();
        let link = config.verbs_settings();
        assert_eq!(link.ports, [("mlx5_0".into(), Some(2)), ("mlx5_1".into(), None)]);
        assert_eq!((link.connect, link.gid_index, link.mtu), (VerbsConnect::Xrc, Some(3), Some(2048)));
        assert_eq!((link.partition_key, link.traffic_class), (Some(0x80ab), 106));
        assert_eq!((link.service_level, link.on_demand), (ServiceLevel::PathRecord, OnDemand::Never));
        assert_eq!(
            (link.cache_bytes, link.ack_timeout.as_secs(), link.gpu_direct),
            (1 << 20, 4, GpuDirect::Always)
        );
        let listed = config.settings().into_iter().map(|setting| (setting.variable, setting.value));
        assert_eq!(Config::from_vars(listed).unwrap(), config);
        assert!(
            link.may_watch && !Config { progress: Progress::Manual, ..config }.verbs_settings().may_watch
        );
    }

    #[test]
    fn values_that_no_fabric_takes_are_refused() {
        for (name, value) in [
            ("DEVICES", "mlx5_0:0"),
            ("DEVICES", ":1"),
            ("GID_INDEX", "256"),
            ("MTU", "1500"),
            ("PKEY", "0x8000"),
            ("TRAFFIC_CLASS", "-1"),
            ("SERVICE_LEVEL", "16"),
        ] {
            assert!(Config::from_vars([(format!("WEFTLINE_VERBS_{name}"), value)]).is_err(), "{name}");
        }
    }
}
