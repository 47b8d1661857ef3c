use super::*;

/// Both ends, over memory that is never freed.
pub fn ends(start: u32) -> [Duplex; 2] {
    let words = |count: usize, value: u64| {
        NonNull::from(Vec::from_iter((0..count).map(|_| AtomicU64::new(value))).leak()).cast()
    };
    let layout = Layout {
        rings: [words(RING_WORDS, 0), words(RING_WORDS, 0)],
        consumed: [0; 2].map(|_| words(1, start.wrapping_mul(CELL_BYTES).into())),
        reply_slot: words(SLOT_WORDS, 0),
    };
    // SAFETY: the parts have the right sizes, and are leaked.
    [0, 1].map(|side| unsafe { Duplex::new(layout, side, start) })
}

pub fn push_number(end: &mut Duplex, number: u64) -> bool {
    end.push(Head { code: 1, words: &[number] }, Payload::Inline(Span::EMPTY))
}

pub fn pop_number(end: &mut Duplex) -> Option<u64> {
    end.pop_brief(|head, _| Some(head.words[0]))
}

#[cfg(not(loom))]
#[test]
fn generated_traffic_matches_a_queue() {
    use std::collections::VecDeque;
    bolero::check!().with_type::<(u16, Vec<(bool, u8, u16)>)>().with_iterations(300).for_each(
        |(back, steps)| {
            let mut ends = ends(0u32.wrapping_sub(u32::from(*back) % 2000));
            let mut model = [VecDeque::new(), VecDeque::new()];
            for (number, &(side, kind, len)) in steps.iter().cycle().take(2000).enumerate() {
                let side = usize::from(side);
                if kind % 2 == 0 {
                    let words = vec![number as u64; usize::from(kind / 2) % 8];
                    let payload = vec![number as u8; (usize::from(len) % (MAX_PAYLOAD + 1)) >> (kind % 11)];
                    if ends[side].push(Head { code: len, words: &words }, Payload::Inline(payload[..].into()))
                    {
                        model[side].push_back((len, words, payload));
                    } else {
                        assert!(!model[side].is_empty(), "an empty ring refused a frame");
                    }
                } else {
                    let copy = |head: Head<'_>, bytes: Span<'_>| {
                        Some((head.code, head.words.to_vec(), bytes.to_vec()))
                    };
                    // A frame that is declined stays.
                    assert_eq!(ends[side].pop_brief(|_, _| None::<()>), None);
                    assert_eq!(ends[side].pop(|_, _| None::<()>), Ok(None));
                    let got = match ends[side].pop_brief(copy) {
                        None => ends[side].pop(|head, payload| match payload {
                            Payload::Inline(bytes) => copy(head, bytes),
                            Payload::Apart(_) => unreachable!(),
                        }),
                        brief => Ok(brief),
                    };
                    assert_eq!(got, Ok(model[1 - side].pop_front()));
                    ends[side].publish_consumed();
                }
            }
        },
    );
}

#[cfg(not(loom))]
#[test]
fn old_payload_is_never_taken_for_a_frame() {
    let [mut writer, mut reader] = ends(0);
    // The payload's last word starts cell 2, and looks like the frame due there one lap later.
    let forged = u64::from(first_position(CELLS + 2, 0)).to_le_bytes().repeat(8);
    assert!(writer.push(Head { code: 1, words: &[] }, Payload::Inline(forged[..].into())));
    assert_eq!(reader.pop(|_, _| Some(())), Ok(Some(())));
    for number in 0..2 * u64::from(CELLS) {
        reader.publish_consumed();
        assert!(push_number(&mut writer, number));
        assert_eq!(pop_number(&mut reader), Some(number));
        assert!(!reader.has_frame());
    }
}

#[cfg(not(loom))]
#[test]
fn only_a_frame_of_one_line_takes_the_reply_slot() {
    for (len, keeps_slot) in [(48, false), (49, true)] {
        let [mut holder, _] = ends(0);
        assert!(holder.push(Head { code: 1, words: &[7] }, Payload::Inline(vec![1; len][..].into())));
        assert_eq!(holder.holds_slot, keeps_slot);
    }
}

#[cfg(not(loom))]
#[test]
fn reply_slot_rests_while_both_sides_send_and_serves_a_ping_pong_again() {
    let mut ends = ends(0);
    let mut in_slot = |both_at_once: bool| {
        let before = ends[0].read.wrapping_add(ends[1].read);
        for _ in 0..1000 {
            for [pushes, side] in
                if both_at_once { [[1, 0], [1, 1], [0, 0], [0, 1]] } else { [[1, 0], [0, 1], [1, 1], [0, 0]] }
            {
                assert!(if pushes == 1 {
                    push_number(&mut ends[side], 7)
                } else {
                    pop_number(&mut ends[side]) == Some(7)
                });
                ends[side].publish_consumed();
            }
        }
        ends[0].read.wrapping_add(ends[1].read).wrapping_sub(before) / SLOT_STRIDE
    };
    assert_eq!(in_slot(false), 2000);
    assert!(in_slot(true) < 50);
    assert!(in_slot(false) > 1700);
    assert_eq!(in_slot(false), 2000);
}

#[cfg(not(loom))]
#[test]
fn impossible_length_is_an_error() {
    let [writer, mut reader] = ends(0);
    let first = u64::from(first_position(0, 0)) | (MAX_PAYLOAD as u64 + 1) << 32;
    // SAFETY: it is the ring's first word.
    unsafe { word(writer.outgoing, 0) }.store(first, Relaxed);
    assert_eq!(reader.pop(|_, _| Some(())), Err(Corrupt(first)));
}

#[cfg(loom)]
#[test]
fn loom_frames_arrive_whole_and_in_order_across_a_wrap() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let [mut writer, mut reader] = ends(u32::MAX - 1);
        let writing = loom::thread::spawn(move || {
            for number in 1..=6 {
                while !push_number(&mut writer, number) {
                    loom::thread::yield_now();
                }
            }
        });
        for number in 1..=6 {
            assert_eq!(await_number(&mut reader), number);
            reader.publish_consumed();
        }
        writing.join().unwrap();
    });
}

#[cfg(loom)]
#[test]
fn loom_reply_slot_passes_back_and_forth() {
    loom::model(|| {
        let [mut asker, mut answerer] = ends(0);
        let answering = loom::thread::spawn(move || {
            for _ in 0..2 {
                let question = await_number(&mut answerer);
                assert!(push_number(&mut answerer, question + 10));
            }
        });
        for question in 1..=2 {
            assert!(push_number(&mut asker, question));
            assert_eq!(await_number(&mut asker), question + 10);
        }
        answering.join().unwrap();
    });
}

#[cfg(loom)]
fn await_number(end: &mut Duplex) -> u64 {
    loop {
        match pop_number(end) {
            Some(number) => return number,
            None => loom::thread::yield_now(),
        }
    }
}
