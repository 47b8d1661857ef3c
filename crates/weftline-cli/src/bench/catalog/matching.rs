//! The cost of a match among many distinct tags. The process sends to itself, so no link hides it.

use anyhow::Result;
use weftline::{Endpoint, Filter};

use super::{Baseline, Test, Variant};
use crate::bench::crew::Crew;
use crate::bench::pattern::{check_stamp, stamp};
use crate::bench::side::Side;
use crate::bench::timing::Figure;
use crate::bench::wire::tag;

const FEW: u64 = 10;
const MANY: u64 = 100_000;

pub const POSTED: Test = Test {
    name: "match-posted",
    about: "A send and its receive, with 100,000 receives posted",
    by_default: false,
    sizes: &[8],
    takes: |size| size == 8,
    main: Variant { run: posted::<MANY>, crew: Crew::Alone },
    baseline: Baseline::Easier("10 tags", Variant { run: posted::<FEW>, crew: Crew::Alone }),
};

pub const UNEXPECTED: Test = Test {
    name: "match-unexpected",
    about: "A send and its receive, with 100,000 messages waiting",
    main: Variant { run: unexpected::<MANY>, crew: Crew::Alone },
    baseline: Baseline::Easier("10 tags", Variant { run: unexpected::<FEW>, crew: Crew::Alone }),
    ..POSTED
};

/// Any fixed cycle would, after one lap, always ask for the oldest tag, which needs no search.
fn random_below(bound: u64) -> impl FnMut() -> u64 {
    let mut state = 1_u64;
    move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((state >> 32) * bound) >> 32
    }
}

fn posted<const TAGS: u64>(side: &mut Side) -> Result<Figure> {
    let own = side.wire.peer(&side.wire.address())?;
    let filter = |index| Filter::tag(tag::FREE + index).peer(own);
    let post = |index| side.wire.endpoint.start_recv(filter(index), vec![0; 8]);
    let mut receives: Vec<_> = (0..TAGS).map(post).collect();
    let mut draw = random_below(TAGS);
    let deliver = |endpoint: &mut Endpoint, index: u64, receive| {
        endpoint.send(own, tag::FREE + index, &index.to_le_bytes())?;
        let mut arrived = endpoint.wait(receive)?.into_vec()?;
        check_stamp(&arrived, index)?;
        stamp(&mut arrived, TAGS);
        anyhow::Ok(arrived)
    };
    let timing = side.time(|wire| {
        let index = draw();
        let receive = &mut receives[index as usize];
        let room = deliver(&mut wire.endpoint, index, *receive)?;
        *receive = wire.endpoint.start_recv(filter(index), room);
        Ok(())
    })?;
    for (index, receive) in (0..).zip(receives) {
        deliver(&mut side.wire.endpoint, index, receive)?;
    }
    Ok(timing.time_each(1))
}

fn unexpected<const TAGS: u64>(side: &mut Side) -> Result<Figure> {
    let own = side.wire.peer(&side.wire.address())?;
    let (out, arrived) = (side.buffer(8)?, side.buffer(8)?);
    for index in 0..TAGS {
        out.stamp(index)?;
        side.wire.send(own, tag::FREE + index, &out)?;
    }
    let mut draw = random_below(TAGS);
    let timing = side.time(|wire| {
        let index = draw();
        wire.receive(own, tag::FREE + index, &arrived)?;
        arrived.check_stamp(index)?;
        wire.send(own, tag::FREE + index, &arrived)
    })?;
    (0..TAGS).try_for_each(|index| side.wire.receive(own, tag::FREE + index, &arrived))?;
    Ok(timing.time_each(1))
}
