use std::task::Waker;

use super::pool::BLOCK_RECORDS;
use super::*;

fn open(requests: &mut Requests, lane: Lane, context: u64) -> (RequestId, OpId) {
    let request = requests.open(Report::new(lane, context), Kind::Send, None);
    let op = requests[request].id();
    requests.note_raw(op, context);
    (request, op)
}

fn pop(requests: &mut Requests, lane: Lane) -> Option<u64> {
    requests.pop(lane, |completion| Some(completion.context))
}

#[test]
fn lane_that_never_empties_keeps_its_order_and_the_pool_stays_small() {
    let mut requests = Requests::new();
    for context in 0..200 {
        requests.report(Report::new(Lane::Raw, context), Kind::Send, None, Ok(0));
        if context >= 5 {
            assert_eq!(pop(&mut requests, Lane::Raw), Some(context - 5));
        }
    }
    assert_eq!(requests.slots(), BLOCK_RECORDS[0]);
}

#[test]
fn quiet_request_is_reported_only_if_it_fails() {
    let mut requests = Requests::new();
    let [(good, op), (bad, _)] = [1, 2].map(|context| open(&mut requests, Lane::RawFailure, context));
    requests.end(Some(good), Ok(0));
    requests.end(Some(bad), Err(Fault::Cancelled));
    assert_eq!([pop(&mut requests, Lane::Raw), pop(&mut requests, Lane::Raw)], [Some(2), None]);
    assert_eq!(requests.resolve(op), None);
}

#[test]
fn name_of_a_released_request_does_not_reach_the_next_user_of_its_record() {
    let mut requests = Requests::new();
    let (first, op) = open(&mut requests, Lane::Caller, 0);
    requests.end(Some(first), Ok(0));
    requests.release(first);
    assert_eq!((open(&mut requests, Lane::Caller, 0).0, requests.resolve(op)), (first, None));
}

#[test]
fn complete_request_moves_between_lanes_with_its_waker() {
    let mut requests = Requests::new();
    let (request, _) = open(&mut requests, Lane::Caller, 7);
    assert!(requests.set_waker(request, Waker::noop()).is_none());
    requests.end(Some(request), Ok(0));
    assert!(requests.alert && requests.first(Lane::Woken) == Some(request));
    assert!(requests.redirect(request, Lane::Owned).is_some());
    assert_eq!((requests.first(Lane::Woken), pop(&mut requests, Lane::Owned)), (None, Some(7)));
}

#[test]
fn find_gives_the_oldest_open_request_while_its_index_comes_and_goes() {
    let (mut requests, mut open_ones) = (Requests::new(), Vec::new());
    for step in 0..400u64 {
        open_ones.push((step % 7, open(&mut requests, Lane::Raw, step % 7)));
        if step % 3 != 0 {
            let (_, (request, _)) = open_ones.remove(step as usize * 5 % open_ones.len());
            requests.end(Some(request), Ok(0));
            requests.release(request);
        }
        if step % 200 < 40 {
            let expected = open_ones.iter().find(|open| open.0 == step % 9).map(|open| open.1.1);
            assert_eq!(requests.find(step % 9), expected);
        }
    }
}
