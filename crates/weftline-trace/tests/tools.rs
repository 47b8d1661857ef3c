//! Callbacks, batches and markers, as a tool in the same process uses them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use weftline_trace::hook::{self, Call, Origin};
use weftline_trace::{self as trace, Arg, Domain, Op, Ops, Phase, Record, Tool};

/// Tools hear the whole process, so tests take turns.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

type Seen<T> = Arc<Mutex<Vec<T>>>;

fn collecting<T: Send + 'static>(ops: impl Into<Ops>, keep: fn(&Record<'_>) -> T) -> (Tool, Seen<T>) {
    let seen = Seen::default();
    let sink = seen.clone();
    (trace::collect(ops, move |batch| sink.lock().unwrap().extend(batch.records.iter().map(keep))), seen)
}

fn send(tag: u64) {
    let mut call = Call::enter(Op::Send, [0xab, 1, tag, 8, 0]);
    hook::record(Op::Retransmit, Origin::of_call(), hook::now(), [4, 8]);
    call.values[4] = 4;
}

#[test]
fn callbacks_fire_on_entry_and_exit_while_they_are_selected() {
    let (_turn, seen) = (alone(), Seen::default());
    let sink = seen.clone();
    let tool = trace::subscribe(Domain::Api, move |phase, call| {
        // A tool's own calls must not come back to it.
        send(99);
        sink.lock().unwrap().push((phase, call.to_string(), trace::external_id()));
    });
    trace::push_external_id(5);
    send(7);
    assert_eq!((trace::pop_external_id(), trace::pop_external_id()), (Some(5), None));
    tool.select(tool.selected() - Op::Send);
    send(8);
    drop(tool);
    assert!(!trace::is_on());
    let line = |error| format!("send(endpoint=0xab, peer=1, tag=7, bytes=8, error={error})");
    assert_eq!(
        *seen.lock().unwrap(),
        [(Phase::Enter, line("none"), Some(5)), (Phase::Exit, line("peer_failed"), Some(5))]
    );
}

#[test]
fn a_correlation_id_ties_a_call_to_its_activity_and_to_the_innermost_external_id() {
    let _turn = alone();
    let (tool, seen) = collecting(Ops::ALL, |record| (record.op, record.correlation, record.get(Arg::Id)));
    trace::push_external_id(1);
    trace::push_external_id(2);
    send(0);
    trace::pop_external_id();
    send(0);
    trace::pop_external_id();
    drop(tool);
    let seen = seen.lock().unwrap();
    let (first, second) = (seen[0].1, seen[3].1);
    let call =
        |id, external| [(Op::Retransmit, id, None), (Op::Send, id, None), (Op::External, id, external)];
    assert_eq!(*seen, [call(first, Some(2)), call(second, Some(1))].concat());
    assert!(first != 0 && second != 0 && first != second);
}

#[test]
fn times_lie_on_the_monotonic_clock() {
    let _turn = alone();
    let (tool, seen) = collecting(Op::Mark, |record| record.begin_ns);
    let before = trace::now_ns();
    trace::mark("");
    let after = trace::now_ns();
    drop(tool);
    assert!((before - 100_000..after + 100_000).contains(&seen.lock().unwrap()[0]));
}

#[test]
fn a_stuck_tool_costs_records_which_are_counted_and_never_blocks_the_program() {
    const MARKS: u64 = 5000;
    let (_turn, (release, stuck), delivered) = (alone(), mpsc::channel::<()>(), Seen::default());
    let (sink, dropped_before) = (delivered.clone(), trace::dropped());
    let tool = trace::collect(Op::Mark, move |batch| {
        let _ = stuck.recv();
        sink.lock().unwrap().push(batch.records.len() as u64);
    });
    (0..MARKS).for_each(|_| trace::mark([b'x'; 2 * trace::MAX_TEXT]));
    drop((release, tool));
    let dropped = trace::dropped() - dropped_before;
    assert!(dropped > 0);
    assert_eq!(delivered.lock().unwrap().iter().sum::<u64>() + dropped, MARKS);
}

#[test]
fn ranges_nest_by_thread_and_stack_and_may_cross_threads() {
    let _turn = alone();
    // Depths are right even for ranges that began before the tool did.
    assert_eq!(trace::push_range("early"), 0);
    let (tool, seen) = collecting(Domain::Marker, |record| (record.op, record.thread));
    assert_eq!((trace::push_range("inner"), trace::push_range_on(9, "apart")), (1, 0));
    let id = trace::start_range("crossing");
    trace::flush();
    std::thread::spawn(move || (trace::stop_range(id), assert_eq!(trace::pop_range(), None))).join().unwrap();
    trace::flush();
    assert_eq!([trace::pop_range(), trace::pop_range(), trace::pop_range()], [Some(1), Some(0), None]);
    assert_eq!([trace::pop_range_on(9), trace::pop_range_on(9)], [Some(0), None]);
    drop(tool);
    let (ops, threads): (Vec<_>, Vec<_>) = seen.lock().unwrap().iter().copied().unzip();
    assert_eq!(ops, [Op::Push, Op::Push, Op::Start, Op::Stop, Op::Pop, Op::Pop, Op::Pop]);
    assert_ne!(threads[2], threads[3]);
}
