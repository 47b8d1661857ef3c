//! `weftline trace --gpu`, on the doubles of the drivers and of their tracers.

use std::ffi::OsStr;
use std::fs;
use std::ops::Range;
use std::process::Command;

use weftline_gpu_doubles::{DIRECTORY, Platform, Program};
use weftline_testkit::{Actor, role, this_test};
use weftline_trace::file::Recording;
use weftline_trace::{Arg, Op, now_ns};

/// A folder with the command and the library that it injects.
struct Installation(tempfile::TempDir);

#[derive(Debug)]
struct Span {
    track: String,
    name: String,
    time: Range<u64>,
    thread: u64,
    chain: u64,
    bytes: u64,
}

impl Installation {
    fn new() -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let library = std::env::current_exe().unwrap().with_file_name("libweftline_roctx.so");
        for file in [env!("CARGO_BIN_EXE_weftline").into(), library] {
            fs::hard_link(&file, folder.path().join(file.file_name().unwrap())).unwrap();
        }
        Self(folder)
    }

    fn trace(&self, platform: Platform, options: &[&str], program: &Command) -> Command {
        let mut command = Command::new(self.0.path().join("weftline"));
        platform.apply(&mut command).env("LD_LIBRARY_PATH", DIRECTORY).current_dir(&self.0);
        command.args(["trace", "--keep", "records"]).args(options).arg("--");
        command.arg(program.get_program()).args(program.get_args());
        command
    }

    fn spans(&self) -> Vec<Span> {
        let mut spans = Vec::new();
        for file in fs::read_dir(self.0.path().join("records")).unwrap() {
            let recording = Recording::open(&file.unwrap().path()).unwrap();
            let is_whole = recording.for_each(|_, record| {
                if record.op == Op::Span {
                    let [track_len, thread, chain, bytes] =
                        [Arg::TrackLen, Arg::Thread, Arg::Chain, Arg::Bytes]
                            .map(|arg| record.get(arg).unwrap());
                    let (track, name) = str::from_utf8(record.text).unwrap().split_at(track_len as usize);
                    let time = record.begin_ns..record.end_ns;
                    spans.push(Span { track: track.into(), name: name.into(), time, thread, chain, bytes });
                }
            });
            assert!(is_whole.unwrap());
        }
        spans
    }
}

fn copy_up_and_down() {
    let program = Program::start();
    program.read(program.upload(&[1; 5000]), 3000);
}

#[test]
fn programs_calls_are_joined_to_the_copies_that_they_cause() {
    if role().is_some() {
        return copy_up_and_down();
    }
    for (platform, call, track, copies) in [
        (Platform::Cuda, "cuMemcpyAsync", "cuda:0 stream", [("copy to GPU", 5000), ("copy from GPU", 3000)]),
        (Platform::Hip, "hipMemcpyAsync", "hip:0 stream", [("Copy", 5000), ("Copy", 3000)]),
    ] {
        let (installation, start_ns) = (Installation::new(), now_ns());
        Actor::start("program", &mut installation.trace(platform, &["--gpu"], &this_test())).finish();
        let (spans, run) = (installation.spans(), start_ns..now_ns());
        assert!(
            spans.iter().all(|it| run.contains(&it.time.start) && run.contains(&it.time.end)),
            "{spans:?}"
        );

        let calls = spans.iter().filter(|span| span.name == call && span.thread != 0);
        let caused = calls.map(|call| {
            let work = spans.iter().find(|it| it.chain == call.chain && it.track.starts_with(track)).unwrap();
            assert!(call.time.start <= work.time.start);
            (work.name.as_str(), work.bytes)
        });
        assert_eq!(caused.collect::<Vec<_>>(), copies);
        let hsa =
            spans.iter().filter(|it| it.name == "hsa_amd_memory_async_copy" || it.track == "HSA copies");
        assert_eq!(hsa.count(), if platform == Platform::Hip { 4 } else { 0 });
    }
}

#[test]
fn nothing_of_the_gpu_is_recorded_unless_asked_for() {
    if role().is_some() {
        return copy_up_and_down();
    }
    for platform in Platform::VENDORS {
        let installation = Installation::new();
        Actor::start("program", &mut installation.trace(platform, &[], &this_test())).finish();
        assert!(installation.spans().is_empty());
    }
}

#[test]
fn report_has_kernels_by_their_readable_names_and_no_polling() {
    for (platform, memory, kernel) in [
        (Platform::Cuda, "cuda", "copy_list(void*)"),
        (Platform::Hip, "hip", "fill(unsigned char*, unsigned long)"),
    ] {
        let (installation, mut bench) = (Installation::new(), Command::new(env!("CARGO_BIN_EXE_weftline")));
        bench.args("bench list --size 128 --time 1ms --no-p99 --blocking --link shm --memory".split(' '));
        let output = installation.trace(platform, &["--gpu"], bench.arg(memory)).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

        let trace = installation.0.path().join("weftline.pftrace");
        let report = Command::new(bench.get_program()).args([OsStr::new("report"), trace.as_ref()]).output();
        let report = String::from_utf8(report.unwrap().stdout).unwrap();
        assert!(report.contains(kernel) && report.contains("device_copy: device to device"), "{report}");
        assert!(!report.contains("EventQuery"), "{report}");
    }
}

#[test]
fn program_runs_on_with_a_warning_where_the_tracer_is_missing() {
    if role().is_some() {
        return copy_up_and_down();
    }
    let (installation, mut log) = (Installation::new(), tempfile::NamedTempFile::new().unwrap());
    // An empty file hides any CUPTI that this machine has.
    let folder = installation.0.path();
    fs::write(folder.join("libcupti.so.13"), "").unwrap();
    fs::write(folder.join("libcupti.so.12"), "").unwrap();
    let mut command = installation.trace(Platform::Cuda, &["--gpu"], &this_test());
    command.env("LD_LIBRARY_PATH", folder).env("CUDA_HOME", folder).stderr(log.reopen().unwrap());
    Actor::start("program", &mut command).finish();
    let log = std::io::read_to_string(&mut log).unwrap();
    assert!(log.contains("CUDA calls will not be traced") && log.contains("install CUPTI"), "{log}");
}
