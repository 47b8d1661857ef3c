//! Loadable links, as their authors and users meet them: the example, and copies of it with faults.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

const LINK_CRATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../weftline-link");

/// A directory with the example under each name, after replacing some of its text.
fn plugins(variants: &[(&str, &str, &str)]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let example = std::fs::read_to_string(format!("{LINK_CRATE}/examples/unix.c")).unwrap();
    for (name, old, new) in variants {
        assert!(example.contains(old), "{old}");
        let source = directory.path().join(format!("{name}.c"));
        std::fs::write(&source, example.replace(old, new)).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-Wno-unused", "-I"]);
        cc.arg(format!("{LINK_CRATE}/include")).arg(source).arg("-o");
        assert!(
            cc.arg(directory.path().join(format!("libweftline-link-{name}.so"))).status().unwrap().success()
        );
    }
    directory
}

fn weftline(path: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weftline"));
    command.args(arguments.split(' ')).env_clear().env("WEFTLINE_PLUGIN_PATH", path);
    command.env("WEFTLINE_INTERFACES", "lo");
    command
}

/// Both streams.
fn output(command: &mut Command, succeeds: bool) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code() == Some(0), succeeds, "{command:?}: {text}");
    text
}

/// A link's entry in `weftline info`.
fn entry(mut info: Command, name: &str) -> Option<Value> {
    let info: Value = serde_json::from_str(&output(&mut info, true)).unwrap();
    info["links"].as_array().unwrap().iter().find(|link| link["name"] == name).cloned()
}

#[test]
fn example_conforms_and_is_listed_and_measured() {
    let directory = plugins(&[("unix", "", "")]);
    let report = output(&mut weftline(directory.path(), "selftest --link unix"), true);
    assert!(
        report.contains("ok      room wakes a sleeper") && report.ends_with("all checks passed\n"),
        "{report}"
    );
    let unix = entry(weftline(directory.path(), "info --json"), "unix").unwrap();
    assert_eq!(unix["state"], "available");
    assert!(unix["detail"].as_str().unwrap().starts_with("over Unix sockets"), "{unix}");
    let rows =
        output(&mut weftline(directory.path(), "bench latency --size 8 --time 1ms --link UNIX --json"), true);
    assert_eq!(serde_json::from_str::<Value>(&rows).unwrap()[0]["link"], "unix");
}

#[test]
fn plugin_that_spoils_bytes_fails_the_selftest() {
    let spoiling = "if (result > 20000) ((char *)bytes)[result / 2] ^= 1;\n    return result == 0";
    let directory = plugins(&[("spoils", "return result == 0", spoiling)]);
    let mut selftest = weftline(directory.path(), "selftest --link spoils");
    assert!(output(&mut selftest, false).contains("came with other bytes"));
}

#[test]
fn encrypted_plugin_conforms_and_one_that_spoils_bytes_now_and_then_loses_none() {
    let spoiling = "static int long_reads;\n\
                    if (result > 20000 && ++long_reads % 64 == 1) ((char *)bytes)[result / 2] ^= 1;\n\
                    return result == 0";
    let directory = plugins(&[("unix", "", ""), ("spoils", "return result == 0", spoiling)]);
    let run = |arguments| {
        let mut command = weftline(directory.path(), arguments);
        output(command.env("WEFTLINE_ENCRYPTION", "required").env("WEFTLINE_STATS", "yes"), true)
    };
    let report = run("selftest --link unix");
    assert!(report.contains("all checks passed") && !report.contains("unix=local"), "{report}");
    let report = run("bench rewrite --size 64k --time 10ms --link spoils");
    assert!(report.contains(" rejected=") && !report.contains(" rejected=0"), "{report}");
}

#[test]
fn faulty_plugins_are_refused_by_name() {
    let faults = [
        (
            "future",
            ".version = WEFTLINE_PLUGIN_VERSION",
            ".version = 7",
            "version 7, and this release takes version 1",
        ),
        ("short", ".size = sizeof(struct weftline_plugin)", ".size = 16", "gives its size as 16 bytes"),
        ("holed", ".arm = arm", ".arm = NULL", "leaves `arm` null"),
        ("nameless", "weftline_plugin = {", "other = {", "does not define weftline_plugin"),
        ("self", "", "", "has the name self, which is taken"),
    ];
    let directory = plugins(&faults.map(|(name, old, new, _)| (name, old, new)));
    std::fs::write(directory.path().join("libweftline-link-junk.so"), "not a library").unwrap();
    for (name, cause) in
        faults.map(|(name, _, _, cause)| (name, cause)).into_iter().chain([("junk", "too short")])
    {
        let link = entry(weftline(directory.path(), "info --json"), name).unwrap();
        let reason = link["reason"].as_str().unwrap();
        assert!(
            reason.contains(&format!("/libweftline-link-{name}.so")) && reason.contains(cause),
            "{reason}"
        );
    }
    let mut listener = weftline(directory.path(), "bench --listen 127.0.0.1:0");
    let error = output(&mut listener, false);
    assert!(error.contains("the future link is refused") && error.contains("version 7"), "{error}");
    // What WEFTLINE_LINKS leaves out is not even loaded.
    output(&mut weftline(directory.path(), "bench latency --size 8 --time 1ms --link tcp"), true);
}

#[test]
fn plugin_that_cannot_work_here_says_why() {
    let directory = plugins(&[("absent", "trial = socket(AF_UNIX", "trial = socket(-1")]);
    let error = output(&mut weftline(directory.path(), "selftest --link absent"), false);
    assert!(error.contains("cannot make a Unix socket: Address family not supported"), "{error}");
}

#[test]
fn only_named_directories_are_searched() {
    let directory = plugins(&[("unix", "", "")]);
    let finds = |path: &str| {
        let mut info = weftline(Path::new(path), "info --json");
        info.current_dir(&directory).env("LD_LIBRARY_PATH", directory.path());
        entry(info, "unix").is_some()
    };
    assert_eq!(["", ":", "none", ".", ":./:"].map(finds), [false, false, false, true, true]);
    let error = output(&mut weftline(&directory.path().join("missing"), "info"), false);
    assert!(error.contains("WEFTLINE_PLUGIN_PATH") && error.contains("cannot read the directory"), "{error}");
}

/// The listener numbers `unix` second, behind a plug-in that the caller lacks, and tcp is the slower.
#[test]
fn processes_with_different_plugins_choose_the_one_they_share() {
    let (both, one) = (plugins(&[("another", "", ""), ("unix", "", "")]), plugins(&[("unix", "", "")]));
    let key = both.path().join("key");
    std::fs::write(&key, "a key that both sides of this test share").unwrap();
    for (listener_links, caller_links) in [("another,unix", "unix"), ("another,unix,tcp", "unix,tcp")] {
        let mut listener =
            weftline(both.path(), &format!("bench --listen 127.0.0.1:0 --link {listener_links}"));
        let mut listener = listener.env("WEFTLINE_KEY_FILE", &key).stderr(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(listener.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        let at = line.trim_end().strip_prefix("Listening on ").expect(&line).trim_end_matches('.');
        let arguments =
            format!("bench latency rate --size 8 --time 50ms --json --link {caller_links} --connect {at}");
        let rows = weftline(one.path(), &arguments).env("WEFTLINE_KEY_FILE", &key).output().unwrap();
        listener.kill().unwrap();
        listener.wait().unwrap();
        assert!(rows.status.success(), "{rows:?}");
        assert_eq!(serde_json::from_slice::<Value>(&rows.stdout).unwrap()[1]["link"], "unix");
    }
}
