//! Matching messages to receives, in MPI's order: each takes the oldest of the other that fits.
//!
//! Traffic that comes in the order expected is matched at the front of a queue, with no hashing.
//! Only what is passed over gets indexed, by the patterns' own masks, so wildcards cost no scan.

mod chains;
mod posted;
mod waiting;

pub(crate) use self::posted::{PostedReceives, ReceiveQueue};
pub(crate) use self::waiting::WaitingMessages;
use crate::peer::Peer;

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    source: Option<Peer>,
    /// Its ignored bits are zero.
    tag: u64,
    ignore: u64,
}

/// What patterns that can share an index have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Class {
    any_source: bool,
    ignore: u64,
}

impl Pattern {
    /// Messages from `source`, or from anyone, whose tag equals `tag` outside the bits of `ignore`.
    #[inline(always)]
    pub fn new(source: Option<Peer>, tag: u64, ignore: u64) -> Self {
        Self { source, tag: tag & !ignore, ignore }
    }

    /// The one peer that it takes messages from, if there is one.
    #[inline(always)]
    pub fn source(self) -> Option<Peer> {
        self.source
    }

    #[inline(always)]
    pub(crate) fn accepts(self, source: Peer, tag: u64) -> bool {
        self.accepts_tag(tag) && self.accepts_source(source)
    }

    #[inline(always)]
    pub(crate) fn accepts_tag(self, tag: u64) -> bool {
        tag & !self.ignore == self.tag
    }

    #[inline(always)]
    pub(crate) fn accepts_source(self, source: Peer) -> bool {
        self.source.is_none_or(|wanted| wanted == source)
    }

    #[inline(always)]
    /// Its tag, and the bits of that which count.
    pub fn tag_and_mask(self) -> (u64, u64) {
        (self.tag, !self.ignore)
    }

    fn class(self) -> Class {
        Class { any_source: self.source.is_none(), ignore: self.ignore }
    }
}

impl Class {
    /// The one pattern of this class that accepts such a message.
    #[inline(always)]
    fn pattern_for(self, source: Peer, tag: u64) -> Pattern {
        Pattern::new((!self.any_source).then_some(source), tag, self.ignore)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::{Requests, Stage};
    use crate::{Fault, Lane, Report};

    /// Two plain lists, searched from the front.
    #[derive(Default)]
    struct Model {
        posted: Vec<(Pattern, u64)>,
        waiting: Vec<(Peer, u64, u64)>,
    }

    fn take<T>(list: &mut Vec<T>, fits: impl Fn(&T) -> bool) -> Option<T> {
        list.iter().position(fits).map(|index| list.remove(index))
    }

    #[test]
    fn generated_operations_agree_with_two_plain_lists() {
        bolero::check!().with_type::<(u8, Vec<[u8; 4]>)>().with_iterations(1500).for_each(|(bias, steps)| {
            let (mut waiting, mut model) = (WaitingMessages::default(), Model::default());
            let requests = &mut Requests::new();
            let mut posted = PostedReceives::new(requests);
            let queues = [(); 3].map(|()| ReceiveQueue::new(requests));
            let mut ops = std::collections::HashMap::new();
            let end = |posted: &mut PostedReceives, requests: &mut Requests, request| {
                posted.remove(requests, request);
                requests.end(Some(request), Err(Fault::Cancelled));
                requests.pop(Lane::Raw, |completion| Some(completion.context)).unwrap()
            };
            for (serial, step) in (1u64..600).zip(steps.iter().cycle()) {
                let [action, source, tag, mask] = step.map(|byte| byte.wrapping_mul(serial as u8 | 1));
                let (peer, tag) = (Peer::from_index(u32::from(source % 3)), u64::from(tag % 16));
                let ignore = [0, 0, 0, 0, 1, 2, 3, 12, 6, u64::MAX][usize::from(mask % 10)];
                let pattern = Pattern::new((source % 5 != 0).then_some(peer), tag, ignore);
                // Long runs of one side let the queues grow deep.
                let receives = (serial / (1 + u64::from(*bias)) % 2 == 0) != (action % 5 == 0);
                if action % 16 == 15 {
                    let victim = serial.saturating_sub(u64::from(mask % 32));
                    assert_eq!(
                        ops.get(&victim).and_then(|&op| requests.resolve(op)).map(|it| end(
                            &mut posted,
                            requests,
                            it
                        )),
                        take(&mut model.posted, |old| old.1 == victim).map(|old| old.1)
                    );
                } else if receives {
                    let got = waiting.find(pattern).map(|slot| waiting.remove(slot));
                    assert_eq!(
                        got,
                        take(&mut model.waiting, |old| pattern.accepts(old.0, old.1)).map(|old| old.2)
                    );
                    match got {
                        // Sometimes the receive is given up, and the message goes back.
                        Some(message) if action % 7 == 0 => {
                            let (peer, tag) = (pattern.source.unwrap_or(peer), pattern.tag);
                            waiting.insert(peer, tag, message, || message);
                            model.waiting.insert(
                                model.waiting.partition_point(|old| old.2 < message),
                                (peer, tag, message),
                            );
                        }
                        Some(_) => {}
                        None => {
                            let request = requests.open_receive(
                                Report::new(Lane::Raw, serial),
                                0,
                                pattern,
                                (&mut [][..]).into(),
                            );
                            let own = pattern.source.map(|peer| queues[peer.index() as usize]);
                            posted.push(requests, own.unwrap_or(posted.wildcards()), request);
                            ops.insert(serial, requests[request].id());
                            model.posted.push((pattern, serial));
                        }
                    }
                } else {
                    let queue = queues[peer.index() as usize];
                    // A message in another context takes none of them, and may pass over all.
                    assert!(action % 11 != 0 || posted.find(requests, (peer, Some(queue)), 1, tag).is_none());
                    let in_front = posted.front_queue(requests, queue).and_then(|list| requests.front(list));
                    let in_front = in_front.filter(|&it| posted.room_for(&requests[it], tag, 0).is_some());
                    let found = posted.find(requests, (peer, Some(queue)), 0, tag);
                    assert!(
                        in_front.is_none_or(|it| found == Some(it) && requests[it].stage == Stage::Posted)
                    );
                    let got = found.map(|request| end(&mut posted, requests, request));
                    assert_eq!(got, take(&mut model.posted, |old| old.0.accepts(peer, tag)).map(|old| old.1));
                    if got.is_none() {
                        waiting.insert(peer, tag, serial, || serial);
                        model.waiting.push((peer, tag, serial));
                    }
                }
                assert_eq!((posted.len(), waiting.iter().count()), (model.posted.len(), model.waiting.len()));
            }
        });
    }
}
