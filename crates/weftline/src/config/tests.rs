use std::os::unix::ffi::OsStrExt;

use super::*;

fn with(variable: &str, value: &str) -> Config {
    Config::from_vars([(variable, value)]).unwrap()
}

fn refusal(variable: &str, value: &str) -> String {
    Config::from_vars([(variable, value)]).unwrap_err().to_string()
}

#[test]
fn values_are_read_as_people_type_them() {
    assert_eq!(with("WEFTLINE_LINKS", " TCP, shm ,tcp\r\n").links.unwrap(), ["tcp", "shm"]);
    assert_eq!(with("WEFTLINE_INTERFACES", "eth0 enP1").interfaces, ["eth0", "enP1"]);
    assert_eq!(with("WEFTLINE_PORTS", "7000 - 7100").ports, Some(7000..=7100));
    assert_eq!(with("WEFTLINE_PORTS", "7000").ports, Some(7000..=7000));
    assert_eq!(with("WEFTLINE_PROGRESS", "Manual").progress, Progress::Manual);
    assert_eq!(with("WEFTLINE_PEER_TIMEOUT", "NEVER").peer_timeout, None);
    assert_eq!(with("WEFTLINE_CLOSE_TIMEOUT", "1.5 s").close_timeout, Duration::from_millis(1500));
    assert_eq!(with("WEFTLINE_PEER_TIMEOUT", "5").peer_timeout, Some(Duration::from_secs(5)));
    assert_eq!(with("WEFTLINE_CLOSE_TIMEOUT", " 0.25\r\n").close_timeout, Duration::from_millis(250));
    assert_eq!(with("WEFTLINE_SPIN", "0").spin, Duration::ZERO);
    assert_eq!(with("WEFTLINE_SPIN", "20µs").spin, Duration::from_micros(20));
    assert!(with("WEFTLINE_STATS", "1").stats);
    for size in ["65536", "64k", "64KiB", "64 KB", ".0625M"] {
        assert_eq!(with("WEFTLINE_EAGER_BUDGET", size).eager_budget, 65536, "{size}");
    }
    assert_eq!(with("WEFTLINE_LINKS", " \r"), Config::default());
}

#[test]
fn advertised_addresses_take_an_optional_port() {
    let (v4, v6) = ("192.0.2.1".parse().unwrap(), "2001:db8::1".parse().unwrap());
    let config = with("WEFTLINE_ADVERTISE", "192.0.2.1:80, 2001:db8::1 [2001:db8::1] [2001:db8::1]:81");
    assert_eq!(config.advertise, [(v4, Some(80)), (v6, None), (v6, Some(81))]);
}

#[test]
fn listed_values_read_back_the_same() {
    let changed = Config::from_vars([
        ("WEFTLINE_LINKS", "tcp"),
        ("WEFTLINE_INTERFACES", "a,b"),
        ("WEFTLINE_PORTS", "1-65535"),
        ("WEFTLINE_ADVERTISE", "[::1]:9,10.0.0.1"),
        ("WEFTLINE_KEY_FILE", "/a b/key"),
        ("WEFTLINE_PEER_TIMEOUT", "never"),
        ("WEFTLINE_SPIN", "1001ns"),
        ("WEFTLINE_EAGER_BUDGET", "65537"),
        ("WEFTLINE_CROSS_COPY", "never"),
        ("WEFTLINE_CUDA", "/opt/cuda"),
    ]);
    for config in [Config::default(), changed.unwrap()] {
        let listed = config.settings().into_iter().map(|setting| (setting.variable, setting.value));
        assert_eq!(Config::from_vars(listed).unwrap(), config);
    }
}

#[test]
fn wrong_word_suggests_the_nearest() {
    assert_eq!(
        refusal("WEFTLINE_PROGRESS", "manaul"),
        r#"WEFTLINE_PROGRESS="manaul": "manaul" is not one of thread, manual; did you mean manual?"#
    );
    assert!(refusal("WEFTLINE_LINKS", "shm,tpc").ends_with("did you mean tcp?"));
    assert!(refusal("WEFTLINE_VERBS", "yse").ends_with("did you mean yes?"));
    assert!(refusal("WEFTLINE_PEER_TIMEOUT", "nevr").ends_with("did you mean never?"));
    assert!(!refusal("WEFTLINE_LINKS", "pigeon").contains("did you mean"));
}

#[test]
fn unusable_values_are_refused() {
    for (variable, value, cause) in [
        ("WEFTLINE_LINKS", ",", "empty"),
        ("WEFTLINE_PORTS", "0", "from 1 to 65535"),
        ("WEFTLINE_PORTS", "9-8", "rising"),
        ("WEFTLINE_ADVERTISE", "node7", "not an IP address"),
        ("WEFTLINE_ADVERTISE", "0.0.0.0", "no peer can connect"),
        ("WEFTLINE_SPIN", "100", "with its unit"),
        ("WEFTLINE_SPIN", "-1s", "expected a time"),
        ("WEFTLINE_PEER_TIMEOUT", "0s", "more than zero"),
        ("WEFTLINE_CLOSE_TIMEOUT", "99999999999999999999999999999999999h", "at most ten years"),
        ("WEFTLINE_EAGER_BUDGET", "65535", "from 64 KiB to 1 TiB"),
        ("WEFTLINE_EAGER_BUDGET", "1.2.3k", "expected a size"),
        ("WEFTLINE_EAGER_BUDGET", "99999999999t", "more bytes"),
    ] {
        let message = refusal(variable, value);
        assert!(message.starts_with(variable) && message.contains(cause), "{message}");
    }
    let not_text = Config::from_vars([("WEFTLINE_KEY_FILE", OsStr::from_bytes(b"\xff"))]);
    assert!(not_text.unwrap_err().to_string().ends_with("not valid UTF-8"));
}

#[test]
fn unknown_variable_warns_and_suggests_the_nearest() {
    let warning = |name| with(name, "tcp").warnings.concat();
    assert_eq!(
        warning("WEFTLINE_LINK"),
        "WEFTLINE_LINK is not a setting and is ignored; did you mean WEFTLINE_LINKS?"
    );
    assert!(warning("weftline_links").ends_with("did you mean WEFTLINE_LINKS?"));
    assert!(warning("WEFTLINE_EAGER").ends_with("did you mean WEFTLINE_EAGER_BUDGET?"));
    assert!(warning("WEFTLINE_ZZZ").ends_with("lists the settings"));
    assert_eq!(warning("PATH"), "");
}

#[test]
fn fields_set_by_the_program_are_checked() {
    let refused = |config: Config| config.check().unwrap_err().variable;
    Config::default().check().unwrap();
    assert_eq!(refused(Config { eager_budget: 1, ..Config::default() }), "WEFTLINE_EAGER_BUDGET");
    assert_eq!(refused(Config { links: Some(Vec::new()), ..Config::default() }), "WEFTLINE_LINKS");
    assert_eq!(refused(Config { spin: Duration::MAX, ..Config::default() }), "WEFTLINE_SPIN");
}

#[test]
fn manual_lists_exactly_the_settings() {
    let row =
        |setting: &Setting| format!("| `{}` | `{}` | {} |", setting.variable, setting.default, setting.help);
    let rows: Vec<_> = Config::default().settings().iter().map(row).collect();
    let manual = include_str!("../../../../docs/settings.md");
    let listed: Vec<_> = manual.lines().filter(|line| line.starts_with("| `WEFTLINE_")).collect();
    assert!(listed == rows, "the table in docs/settings.md should be:\n{}\n", rows.join("\n"));
}
