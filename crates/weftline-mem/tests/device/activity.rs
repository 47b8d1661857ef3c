//! Copies as activity in traces.

use weftline_gpu_doubles::{Platform, Program, on, pattern};
use weftline_trace::{Arg, Op};

use crate::{MIB, memory, read_all, settle};

#[test]
fn every_byte_that_is_copied_has_one_record_that_says_how() {
    on(&Platform::ALL, || {
        let program = Program::start();
        let (sender, records) = std::sync::mpsc::channel();
        let tool = weftline_trace::collect(Op::DeviceCopy, move |batch| {
            for record in batch.records {
                assert!(record.begin_ns <= record.end_ns);
                sender.send((record.text.to_vec(), record.get(Arg::Bytes).unwrap() as usize)).unwrap();
            }
        });
        let [mut first, mut second] = [(); 2].map(|()| memory(&[(program.allocate(3 * MIB), 3 * MIB)]));
        first.write(0, &pattern(1, 3 * MIB)).unwrap();
        settle(&mut first);
        let mut ticket = Vec::new();
        assert!(first.ticket(&mut ticket).unwrap() && second.fetch(&ticket, 2 * MIB).unwrap());
        settle(&mut second);
        read_all(&mut second);
        second.read_now(0, &mut [0; 8]).unwrap();
        drop(tool);

        let records: Vec<_> = records.try_iter().collect();
        let bytes =
            |how: &str| records.iter().filter(|it| it.0 == how.as_bytes()).map(|it| it.1).sum::<usize>();
        let mapped = if Platform::current() == Platform::GdrCopy { 8 } else { 0 };
        assert_eq!(
            ["host to device", "device to device", "device to host", "device to host, by GDRCopy"].map(bytes),
            [3 * MIB, 2 * MIB, 3 * MIB + 8 - mapped, mapped]
        );
    });
}
