//! The files that traced processes leave. Each such process is this program, run again.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use weftline_trace::file::{ReadError, Recording};
use weftline_trace::hook::Paired;
use weftline_trace::{self as trace, Arg, Op, Ops};

const SCRIPT: &str = "WEFTLINE_TEST_SCRIPT";

fn numbers(range: std::ops::Range<u32>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

/// The call, tag and length of each of many messages. Most are like one just before.
fn messages() -> impl Iterator<Item = (Op, u64, u64)> {
    (0..30_000).map(|number| match number % 1000 {
        ..900 => ([Op::Send, Op::Recv][number as usize % 2], number / 2 % 3, 8),
        _ => (Op::Send, number, number % 7),
    })
}

#[test]
fn child() {
    let Ok(script) = std::env::var(SCRIPT) else { return };
    if script.starts_with("messages") {
        trace::select_for_file(Ops::ALL);
        for (number, (call, tag, len)) in (0..).zip(messages()) {
            if number % 500 == 0 && script == "messages" {
                trace::flush();
            }
            Paired::begin(call).unwrap().end(Paired::now(), [1, 2, 3, 0, 4, tag, len, number], u64::MAX);
        }
        // SAFETY: it only ends this process.
        unsafe { libc::raise(libc::SIGKILL) };
    }
    // Several laps of the smallest ring. The last marks are in nothing else.
    for some in numbers(0..5000).chunks(500) {
        trace::flush();
        some.iter().for_each(trace::mark);
    }
    match &*script {
        // SAFETY: it only ends this process.
        "killed" => _ = unsafe { libc::raise(libc::SIGKILL) },
        // SAFETY: the child only records and exits.
        "forks" => unsafe {
            if libc::fork() == 0 {
                trace::mark("child");
                libc::_exit(0);
            }
            libc::wait(std::ptr::null_mut());
        },
        "pauses" => {
            trace::select_for_file(Ops::NONE);
            trace::mark("unseen");
            trace::select_for_file(Op::Mark);
            trace::mark("5000");
        }
        _ => trace::flush(),
    }
}

fn run(script: &str, directory: &Path, buffer: &str) -> (Output, Vec<PathBuf>) {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", "child"]).env(SCRIPT, script);
    let output =
        child.env("WEFTLINE_TRACE", directory).env("WEFTLINE_TRACE_BUFFER", buffer).output().unwrap();
    (output, std::fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path()).collect())
}

fn marks(path: &Path) -> Result<(Vec<String>, bool), ReadError> {
    let mut marks = Vec::new();
    let is_whole = Recording::open(path)?.for_each(|_, record| marks.push(trace::printable(record.text)))?;
    Ok((marks, is_whole))
}

#[test]
fn every_record_is_there_once_however_the_process_ends() {
    for (script, count) in [("exits", 5000), ("killed", 5000), ("pauses", 5001)] {
        let directory = tempfile::tempdir().unwrap();
        let (output, files) = run(script, directory.path(), "64k");
        assert_eq!(output.status.success(), script != "killed");
        assert_eq!((marks(&files[0]).unwrap().0, files.len()), (numbers(0..count), 1), "{script}");
    }
}

#[test]
fn a_paired_record_is_read_as_its_call_and_its_message_though_others_are_dropped() {
    for script in ["messages", "messages that overrun the ring"] {
        let (directory, expected) = (tempfile::tempdir().unwrap(), Vec::from_iter(messages()));
        let (mut found, path) = (Vec::new(), run(script, directory.path(), "64k").1.remove(0));
        assert!(
            Recording::open(&path).unwrap().for_each(|_, record| found.push(record.with_text(&[]))).unwrap()
        );
        assert!(found.len() == 2 * expected.len() || (script != "messages" && !found.is_empty()));
        for [message, call] in found.as_chunks().0 {
            let (op, tag, len) = expected[message.get(Arg::Number).unwrap() as usize];
            assert_eq!(message.op, if op == Op::Send { Op::Sent } else { Op::Received });
            assert_eq!(message.values[..7], [1, 2, 3, 0, 4, tag, len]);
            assert_eq!((call.op, call.get(Arg::Tag), call.correlation), (op, Some(tag), message.correlation));
        }
        for [earlier, later] in Vec::from_iter(found.iter().skip(1).step_by(2)).array_windows() {
            assert!(earlier.end_ns <= later.begin_ns && earlier.correlation < later.correlation);
        }
    }
}

#[test]
fn a_file_of_version_1_is_read_whole() {
    let directory = tempfile::tempdir().unwrap();
    let path = run("killed", directory.path(), "64k").1.remove(0);
    // The versions differ only in records that this file has none of.
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[8] = 1;
    std::fs::write(&path, bytes).unwrap();
    assert_eq!(marks(&path).unwrap(), (numbers(0..5000), true));
}

#[test]
fn a_forked_child_has_a_file_of_its_own() {
    let directory = tempfile::tempdir().unwrap();
    let (_, files) = run("forks", directory.path(), "64 KiB");
    let mut found: Vec<_> = files.iter().map(|file| marks(file).unwrap().0).collect();
    found.sort();
    assert_eq!(found, [numbers(0..5000), vec!["child".into()]]);
}

#[test]
fn a_cut_file_gives_what_it_holds_and_a_damaged_one_never_panics() {
    let directory = tempfile::tempdir().unwrap();
    let path = run("exits", directory.path(), "64k").1.remove(0);
    let (whole, all) = (std::fs::read(&path).unwrap(), numbers(0..5000));
    assert!(marks(&path).unwrap().1);
    let mut most = 0;
    for len in (200..whole.len()).step_by(2999).chain([whole.len() - 1]) {
        std::fs::write(&path, &whole[..len]).unwrap();
        let (found, is_whole) = marks(&path).unwrap();
        assert!(!is_whole && found.len() >= most && all.starts_with(&found), "cut at {len}");
        most = found.len();
    }
    assert_eq!(most, 4999);

    let ring = 1 << 16;
    for at in (0..220).chain(ring..ring + 160).chain(2 * ring + 256..2 * ring + 400).step_by(7) {
        let mut damaged = whole.clone();
        damaged[at] ^= 0xff;
        std::fs::write(&path, damaged).unwrap();
        assert!(marks(&path).map_or(true, |(found, _)| found.len() < 2 * all.len()), "damage at {at}");
    }
    std::fs::write(&path, b"WLTRACE\n\x03\0\0\0\0\0\0\0").unwrap();
    assert!(matches!(marks(&path), Err(ReadError::Version(3))));
}

#[test]
fn wrong_settings_draw_a_warning_and_the_program_runs() {
    let (output, _) = run("exits", Path::new("/dev/null/traces"), "1 byte");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success());
    assert!(stderr.contains("WEFTLINE_TRACE_BUFFER=\"1 byte\" is ignored"), "{stderr}");
    assert!(stderr.contains("cannot trace to /dev/null/traces"), "{stderr}");
}
