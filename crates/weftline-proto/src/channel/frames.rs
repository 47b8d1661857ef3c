//! Hands each frame to the part of the channel that it concerns.

use weftline_link::{Flow, PathId, Span};

use super::{Channel, Violation, checked_ticket};
use crate::common::Common;
use crate::completion::Fault;
use crate::frame::Frame;

impl Channel {
    pub fn on_frame(
        &mut self,
        common: &mut Common,
        path: PathId,
        frame: Frame,
        payload: Span<'_>,
    ) -> Result<Flow, Violation> {
        self.check_frame_order(frame == Frame::More)?;
        match frame {
            Frame::Eager { label, len, id, level } => {
                return self.on_eager(common, path, (label, len, id, level), payload);
            }
            Frame::More => return self.on_more(common, payload),
            Frame::Header { label, len, id, pushed } => {
                return self.on_header(common, path, (label, len, id, pushed), payload);
            }
            Frame::Pull { id, from, to, to_gpu } => {
                self.on_pull(common, id, from as usize..to as usize, to_gpu)?
            }
            Frame::Ticket { id, more } => self.on_ticket(common, id, more, payload)?,
            Frame::Fetched { id } => self.on_fetched(common, id),
            Frame::Intact { id } => return self.on_intact(common, path, id),
            Frame::Done { id, outcome } => return self.on_done(common, path, id, outcome, payload),
            Frame::Withdraw { id, abandoned } => {
                if !self.turn_away(common, id, Fault::Cancelled) {
                    self.on_withdraw(common, id, abandoned);
                }
            }
            Frame::Offer { id } => self.on_offer(common, id, checked_ticket(payload)?),
            Frame::Verdict { name, health } => self.on_verdict(common, name, health),
            Frame::AskCredit { cost } => self.on_ask_credit(common, cost),
            Frame::Keep { id } => self.on_keep(common, id),
            Frame::Credit { limit } => {
                self.credit.on_answer(limit);
                self.mark(common);
            }
            Frame::Rewind => self.on_rewind(common),
            Frame::Bye { is_final } => self.on_bye(common, is_final),
            access => self.serve(common, path, access, payload)?,
        }
        Ok(Flow::Continue)
    }

    pub fn on_unnumbered(
        &mut self,
        common: &mut Common,
        path: PathId,
        frame: Frame,
        payload: Span<'_>,
    ) -> Result<(), Violation> {
        match frame {
            Frame::Ack { received, eager_limit, notifications } => {
                self.on_ack(common, received, eager_limit, notifications)?
            }
            Frame::Name { name } => {
                self.paths.on_name(path, name);
                self.on_identity(payload);
            }
            Frame::Aside => common.keep_aside(self.peer, payload),
            Frame::Resume { next: u64::MAX } => {
                self.close(common, "it has given this endpoint up, or is closing".into(), false)
            }
            Frame::Resume { next } if self.replay.may_resume_at(next) => {
                let state = &mut common.paths[path.index()];
                (state.next, state.leading_peer) = (next, None);
            }
            _ => return Err(Violation("skipped frames")),
        }
        Ok(())
    }
}
