//! Tensors with their names, types and shapes.

use weftline::tensor::Spec;
use weftline::{Buffer, Error, Wait};

use crate::job::sharing;
use crate::support::*;

fn specs(len: usize) -> Vec<Spec> {
    vec![Spec::new("weight", "uint8", [len as u64]), Spec::new("bias", "int16", [2, 3]).in_order([1, 0])]
}

fn parts(len: usize, seed: usize) -> Vec<Vec<u8>> {
    vec![pattern(len, seed), pattern(12, seed + 1)]
}

#[test]
fn tensors_that_do_not_fit_wait_for_a_receive_that_they_do() {
    sharing(
        |a, job| {
            for len in [0, 5, LONG] {
                let sends = [0, 1].map(|seed| a.send_tensors(job.peer, 1, specs(len), parts(len, seed)));
                for send in sends {
                    send.wait().result.unwrap();
                }
            }
            assert_says(a.send_tensors(job.peer, 1, specs(1), vec![0; 3]).wait().result, "have 13 bytes");
            job.meet();
        },
        |b, job| {
            for len in [0, 5, LONG] {
                assert!(matches!(b.recv_tensors(1, len).wait().result, Err(Error::TooLong { .. })));
                let wrong = b.recv_tensors_into(1, specs(len + 1), vec![0; len + 13]).wait();
                assert_says(wrong.result, "is expected");

                let first = b.recv_tensors(1, len + 12).wait();
                assert_eq!((first.result.unwrap().peer, first.manifest.specs), (job.peer, specs(len)));
                assert!(first.buffer == Buffer::Parts(parts(len, 0)));
                let second = b.recv_tensors_into(1, specs(len), vec![0; len + 12]).wait();
                assert_same(&second.buffer.into_vec(), &parts(len, 1).concat());
            }
            job.meet();
        },
    );
}

#[test]
fn receive_that_is_dropped_half_way_loses_nothing() {
    sharing(
        |a, job| {
            job.meet();
            job.stop();
            let mut receive = a.recv_tensors(1, usize::MAX);
            let early = receive.wait_for(BRIEF.unwrap());
            drop(receive);
            job.resume();
            // Shared memory needs nothing of the sender.
            let received = early.unwrap_or_else(|| a.recv_tensors(1, usize::MAX).wait());
            assert!(received.buffer == Buffer::Parts(parts(HUGE, 0)), "{:?}", received.result);
            job.meet();
        },
        |b, job| {
            let send = b.send_tensors(job.peer, 1, specs(HUGE), parts(HUGE, 0));
            b.flush(job.peer).wait().result.unwrap();
            job.meet();
            send.wait().result.unwrap();
            job.meet();
        },
    );
}
