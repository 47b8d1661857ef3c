//! The double's queue pairs: their states, and the running of work requests.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::{ptr, slice};

use super::{Kind, World, get, gid, lid, set, status, sys, world};

pub const MAX_READS: u8 = 4;

pub struct Completions {
    pub room: usize,
    /// Each with the requests that it frees.
    pub entries: VecDeque<(sys::Completion, Vec<Posted>)>,
    pub armed: bool,
    pub channel: usize,
}

pub struct Receives {
    pub number: u32,
    pub room: usize,
    pub posted: VecDeque<(u64, sys::Sge)>,
    pub context: usize,
    pub completions: usize,
    pub xrc_domain: Option<(usize, u64)>,
}

pub struct Posted {
    request: sys::SendWr,
    local: sys::Sge,
    /// What a send or a write held as it was posted.
    payload: Vec<u8>,
}

#[derive(Default)]
pub struct Pair {
    pub kind: u32,
    /// All that have been set so far.
    pub attributes: sys::QpAttr,
    pub holders: u32,
    pub device: usize,
    pub context: usize,
    pub sizes: sys::QpCap,
    pub completions: usize,
    pub shared: usize,
    pub xrc_domain: Option<(usize, u64)>,
    /// On iWARP, the side that accepted, until it has heard from the other.
    pub must_listen: bool,
    pub receives: VecDeque<(u64, sys::Sge)>,
    pub waiting: VecDeque<Posted>,
    pub unsignalled: Vec<Posted>,
    /// Requests whose places are taken until a completion is polled.
    pub occupied: u32,
}

impl Pair {
    /// One that only binds windows lets nobody in.
    pub fn carries_traffic(&self) -> bool {
        self.attributes.qp_access_flags != 0
    }
}

thread_local! {
    /// The addresses of registered dma-bufs, latest last, and where the bytes behind each are mapped.
    static DMA_BUFS: std::cell::RefCell<Vec<(std::ops::Range<usize>, usize)>> = Default::default();
}

/// Has `range` stand for the bytes from `offset` in a dma-buf, which the GPU's double makes of a memfd.
pub fn back_by(dma_buf: c_int, offset: usize, range: std::ops::Range<usize>) {
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping, at an address that the kernel picks.
    let start =
        unsafe { libc::mmap(ptr::null_mut(), offset + range.len(), rights, libc::MAP_SHARED, dma_buf, 0) };
    DMA_BUFS.with_borrow_mut(|all| all.push((range, start.expose_provenance() + offset)));
}

fn behind(address: u64) -> u64 {
    let address = address as usize;
    DMA_BUFS.with_borrow(|all| {
        let backed = all.iter().rfind(|(range, _)| range.contains(&address));
        backed.map_or(address, |(range, start)| start + (address - range.start)) as u64
    })
}

fn read(address: u64, len: u32) -> Vec<u8> {
    let address = behind(address);
    // SAFETY: the range is an inline argument, or was checked against a registration.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address as usize), len as usize) }.to_vec()
}

fn write(address: u64, bytes: &[u8]) {
    let address = behind(address);
    // SAFETY: the range was checked against a registration.
    unsafe { ptr::copy(bytes.as_ptr(), ptr::with_exposed_provenance_mut(address as usize), bytes.len()) }
}

/// The attributes that a change of state needs, and those that it also allows, as in Linux's `qp_state_table`.
fn rule(kind: u32, is_iwarp: bool, from: u32, to: u32) -> Option<(c_int, c_int)> {
    use sys::*;
    let place = QP_PKEY_INDEX | QP_PORT | QP_ACCESS_FLAGS;
    let serving = if kind == QPT_XRC_SEND { 0 } else { QP_MAX_DEST_RD_ATOMIC | QP_MIN_RNR_TIMER };
    let issuing = if kind == QPT_XRC_RECV { 0 } else { QP_RETRY_CNT | QP_RNR_RETRY | QP_MAX_QP_RD_ATOMIC };
    Some(match (from, to) {
        (_, QPS_ERR) => (0, 0),
        (..QPS_RTS, _) if is_iwarp && to <= from + 1 => (0, QP_ACCESS_FLAGS | QP_PORT),
        (0, QPS_INIT) => (place, 0),
        (QPS_INIT, QPS_INIT) => (0, place),
        (QPS_INIT, QPS_RTR) => {
            (QP_AV | QP_PATH_MTU | QP_DEST_QPN | QP_RQ_PSN | serving, QP_ACCESS_FLAGS | QP_PKEY_INDEX)
        }
        (QPS_RTR, QPS_RTS) => (QP_TIMEOUT | QP_SQ_PSN | issuing, QP_ACCESS_FLAGS),
        _ => return None,
    })
}

pub extern "C" fn modify(handle: *mut sys::Qp, change: *mut sys::QpAttr, mask: c_int) -> c_int {
    status(|world| {
        let (number, new) = (get(handle).qp_num, get(change));
        let pair = &world.pairs[&number];
        let (mut now, kind) = (pair.attributes, world.adapters[pair.device].kind);
        let to = if mask & sys::QP_STATE == 0 { now.qp_state } else { new.qp_state };
        let is_legal =
            rule(pair.kind, kind == Kind::Iwarp, now.qp_state, to).is_some_and(|(needed, allowed)| {
                mask & needed == needed && mask & !(needed | allowed | sys::QP_STATE) == 0
            });
        world.require(is_legal, format!("state {} to {to} with mask {mask:#x}", now.qp_state))?;
        macro_rules! take {
            ($($bit:ident $field:ident),*) => { $(if mask & sys::$bit != 0 { now.$field = new.$field })* };
        }
        take!(QP_STATE qp_state, QP_ACCESS_FLAGS qp_access_flags, QP_PKEY_INDEX pkey_index, QP_AV ah_attr);
        take!(QP_PATH_MTU path_mtu, QP_DEST_QPN dest_qp_num, QP_RQ_PSN rq_psn, QP_SQ_PSN sq_psn);
        take!(QP_MAX_QP_RD_ATOMIC max_rd_atomic, QP_MAX_DEST_RD_ATOMIC max_dest_rd_atomic, QP_TIMEOUT timeout);
        world
            .require(now.max_rd_atomic.max(now.max_dest_rd_atomic) <= MAX_READS, "too many reads at once")?;
        world.require(
            kind != Kind::Roce || mask & sys::QP_AV == 0 || now.ah_attr.is_global == 1,
            "RoCE without a GID",
        )?;
        world.pairs.get_mut(&number).unwrap().attributes = now;
        world.run(number);
        Ok(())
    })
}

fn receives(mut chain: *mut sys::RecvWr) -> impl Iterator<Item = (u64, sys::Sge)> {
    std::iter::from_fn(move || {
        let request = (!chain.is_null()).then(|| get(chain))?;
        chain = request.next;
        Some((request.wr_id, get(request.sg_list)))
    })
}

pub extern "C" fn post_shared_receives(
    queue: *mut sys::Srq,
    chain: *mut sys::RecvWr,
    _: *mut *mut sys::RecvWr,
) -> c_int {
    status(|world| {
        let queue = world.shared_queues.get_mut(&queue.addr()).unwrap();
        queue.posted.extend(receives(chain));
        let fits = queue.posted.len() <= queue.room;
        world.require(fits, "shared queue overrun")
    })
}

pub extern "C" fn post_receives(
    handle: *mut sys::Qp,
    chain: *mut sys::RecvWr,
    _: *mut *mut sys::RecvWr,
) -> c_int {
    status(|world| {
        let pair = world.pairs.get_mut(&get(handle).qp_num).unwrap();
        pair.receives.extend(receives(chain));
        let fits = pair.receives.len() <= pair.sizes.max_recv_wr as usize && pair.attributes.qp_state != 0;
        world.require(fits, "receive queue overrun, or posted to in RESET")
    })
}

pub extern "C" fn post_sends(
    handle: *mut sys::Qp,
    mut chain: *mut sys::SendWr,
    _: *mut *mut sys::SendWr,
) -> c_int {
    status(|world| {
        let number = get(handle).qp_num;
        while !chain.is_null() {
            let (request, pair) = (get(chain), world.pairs.get_mut(&number).unwrap());
            let local = get(request.sg_list);
            pair.occupied += 1;
            let inline_room = if request.send_flags & sys::SEND_INLINE == 0 {
                u32::MAX
            } else {
                pair.sizes.max_inline_data
            };
            let rules = [
                (
                    pair.attributes.qp_state >= sys::QPS_RTS && pair.kind != sys::QPT_XRC_RECV,
                    "send before RTS",
                ),
                (pair.occupied <= pair.sizes.max_send_wr, "send queue overrun"),
                (
                    local.length <= inline_room.min(world.adapters[pair.device].max_message),
                    "request too long",
                ),
                (!pair.must_listen, "iWARP's accepting side sent first"),
            ];
            rules.into_iter().try_for_each(|(holds, what)| world.require(holds, what))?;
            world.fences += usize::from(request.send_flags & sys::SEND_FENCE != 0);
            let copies_out = matches!(request.opcode, sys::WR_SEND | sys::WR_RDMA_WRITE);
            let payload = if copies_out { read(local.addr, local.length) } else { Vec::new() };
            world.pairs.get_mut(&number).unwrap().waiting.push_back(Posted { request, local, payload });
            chain = request.next;
        }
        world.run(number);
        Ok(())
    })
}

pub extern "C" fn poll(queue: *mut sys::Cq, room: c_int, out: *mut sys::Completion) -> c_int {
    world(|world| {
        let entries = &mut world.completion_queues.get_mut(&queue.addr()).unwrap().entries;
        let taken: Vec<_> = entries.drain(..entries.len().min(room as usize)).collect();
        for (place, (completion, freed)) in taken.iter().enumerate() {
            set(out.wrapping_add(place), *completion);
            let Some(pair) = world.pairs.get_mut(&completion.qp_num) else { continue };
            pair.occupied -= freed.len() as u32;
            let was_kept = freed.iter().all(|Posted { request, local, payload }| {
                request.send_flags & sys::SEND_INLINE != 0
                    || read(local.addr, payload.len() as u32) == *payload
            });
            let _ = world.require(was_kept, "a buffer was changed before its completion");
        }
        taken.len() as c_int
    })
}

pub extern "C" fn arm(queue: *mut sys::Cq, _: c_int) -> c_int {
    world(|world| world.completion_queues.get_mut(&queue.addr()).unwrap().armed = true);
    0
}

impl World {
    pub(super) fn complete(&mut self, address: usize, completion: sys::Completion, freed: Vec<Posted>) {
        let queue = self.completion_queues.get_mut(&address).unwrap();
        queue.entries.push_back((completion, freed));
        if std::mem::take(&mut queue.armed) {
            self.channels.get_mut(&queue.channel).unwrap().push(address);
        }
        let fits = queue.entries.len() <= queue.room;
        let _ = self.require(fits, "completion queue overrun");
    }

    /// Runs or flushes what waits at a pair.
    pub(super) fn run(&mut self, qp_num: u32) {
        let is_halted = |world: &Self| world.pairs[&qp_num].attributes.qp_state == sys::QPS_ERR;
        while (is_halted(self) || !self.holds_traffic)
            && let Some(posted) = self.pairs.get_mut(&qp_num).unwrap().waiting.pop_front()
        {
            let outcome =
                if is_halted(self) { Err(sys::WC_WR_FLUSH_ERR) } else { self.execute(qp_num, &posted) };
            let (pair, request) = (self.pairs.get_mut(&qp_num).unwrap(), posted.request);
            pair.unsignalled.push(posted);
            if outcome.is_err() {
                pair.attributes.qp_state = sys::QPS_ERR;
            }
            if outcome.is_err() || request.send_flags & sys::SEND_SIGNALED != 0 {
                let (queue, freed) = (pair.completions, std::mem::take(&mut pair.unsignalled));
                let status = outcome.err().unwrap_or(sys::WC_SUCCESS);
                self.complete(
                    queue,
                    sys::Completion { wr_id: request.wr_id, status, qp_num, ..Default::default() },
                    freed,
                );
            }
        }
        while is_halted(self)
            && let Some((wr_id, _)) = self.pairs.get_mut(&qp_num).unwrap().receives.pop_front()
        {
            let flushed =
                sys::Completion { wr_id, status: sys::WC_WR_FLUSH_ERR, qp_num, ..Default::default() };
            self.complete(self.pairs[&qp_num].completions, flushed, Vec::new());
        }
    }

    /// Whether the packets of one pair get to another, and are in sequence there.
    fn reaches(&self, from: &Pair, to: &Pair) -> bool {
        let (ours, theirs, address) = (&from.attributes, &to.attributes, from.attributes.ah_attr);
        let [near, far] = [from, to].map(|pair| &self.adapters[pair.device]);
        let is_addressed = match far.kind {
            Kind::InfiniBand => address.dlid == lid(to.device),
            Kind::Roce => {
                address.dgid == gid(far.kind, to.device) && address.sgid_index == theirs.ah_attr.sgid_index
            }
            Kind::Iwarp => true,
        };
        let [our_key, their_key] = [(near, ours), (far, theirs)]
            .map(|(adapter, set)| adapter.partitions[usize::from(set.pkey_index)]);
        is_addressed
            && (near.island, near.port_state, far.port_state)
                == (far.island, sys::PORT_ACTIVE, sys::PORT_ACTIVE)
            && matches!(theirs.qp_state, sys::QPS_RTR | sys::QPS_RTS)
            && (ours.sq_psn, ours.path_mtu) == (theirs.rq_psn, theirs.path_mtu)
            && (our_key ^ their_key) & 0x7fff == 0
            && (our_key | their_key) & 0x8000 != 0
    }

    pub(super) fn allows(&self, context: usize, key: u32, address: u64, len: u32, access: u32) -> bool {
        self.regions.get(&key).is_some_and(|region| {
            let is_inside =
                region.range.start as u64 <= address && address + u64::from(len) <= region.range.end as u64;
            region.context == context && is_inside && region.access & access == access
        })
    }

    fn execute(&mut self, number: u32, Posted { request, local, payload }: &Posted) -> Result<(), u32> {
        let from = &self.pairs[&number];
        let (target, is_iwarp) =
            (from.attributes.dest_qp_num, self.adapters[from.device].kind == Kind::Iwarp);
        let to = self
            .pairs
            .get(&target)
            .filter(|to| to.attributes.dest_qp_num == number && self.reaches(from, to));
        let to = to.ok_or(sys::WC_RETRY_EXC_ERR)?;
        // Under XRC the named queue also says whose memory is meant.
        let (shared, context, completions) = if to.kind == sys::QPT_XRC_RECV {
            let is_named =
                |queue: &Receives| queue.number == request.remote_srqn && queue.xrc_domain == to.xrc_domain;
            let (&shared, queue) = self
                .shared_queues
                .iter()
                .find(|(_, queue)| is_named(queue))
                .ok_or(sys::WC_REM_INV_REQ_ERR)?;
            (shared, queue.context, queue.completions)
        } else {
            (to.shared, to.context, to.completions)
        };
        // SAFETY: both fields are integers, and the whole request was initialised.
        let (rkey, operand) = unsafe { (request.second.rkey, request.second.compare_add) };
        let (here, there, rkey) = match request.opcode {
            sys::WR_SEND => (0, 0, 0),
            sys::WR_RDMA_WRITE => (0, sys::ACCESS_REMOTE_WRITE, rkey),
            sys::WR_RDMA_READ if is_iwarp => (sys::ACCESS_REMOTE_WRITE, sys::ACCESS_REMOTE_READ, rkey),
            sys::WR_RDMA_READ => (sys::ACCESS_LOCAL_WRITE, sys::ACCESS_REMOTE_READ, rkey),
            _ => (sys::ACCESS_LOCAL_WRITE, sys::ACCESS_REMOTE_ATOMIC, request.atomic_rkey),
        };
        let (remote, is_inline) = (request.remote_addr, request.send_flags & sys::SEND_INLINE != 0);
        let rules = [
            (
                (is_inline && here == 0)
                    || self.allows(from.context, local.lkey, local.addr, local.length, here),
                "bad local key",
            ),
            (to.attributes.qp_access_flags & there == there, "the target pair does not allow this"),
            (
                from.attributes.max_rd_atomic <= to.attributes.max_dest_rd_atomic,
                "more reads than the target serves",
            ),
            (
                there != sys::ACCESS_REMOTE_ATOMIC || (remote % 8 == 0 && local.length == 8),
                "misshapen atomic",
            ),
        ];
        rules
            .into_iter()
            .try_for_each(|(holds, what)| self.require(holds, what))
            .map_err(|_| sys::WC_LOC_PROT_ERR)?;
        if there != 0 && !self.allows(context, !rkey, remote, local.length, there) {
            return Err(sys::WC_REM_ACCESS_ERR);
        }
        let to = self.pairs.get_mut(&target).unwrap();
        to.must_listen = false;
        match request.opcode {
            sys::WR_SEND => {
                let queue =
                    self.shared_queues.get_mut(&shared).map_or(&mut to.receives, |queue| &mut queue.posted);
                let receive = queue.pop_front().filter(|(_, into)| {
                    local.length <= into.length
                        && self.allows(context, into.lkey, into.addr, into.length, sys::ACCESS_LOCAL_WRITE)
                });
                let _ = self.require(receive.is_some(), "a send met an empty receive queue, or a bad buffer");
                let (wr_id, into) = receive.ok_or(sys::WC_RNR_RETRY_EXC_ERR)?;
                write(into.addr, payload);
                let arrival =
                    sys::Completion { wr_id, byte_len: local.length, qp_num: target, ..Default::default() };
                self.complete(completions, arrival, Vec::new());
            }
            sys::WR_RDMA_WRITE => write(remote, payload),
            opcode => {
                let old = read(remote, local.length);
                write(local.addr, &old);
                match (opcode, old.first_chunk().map(|word| u64::from_ne_bytes(*word))) {
                    (sys::WR_ATOMIC_FETCH_AND_ADD, Some(old)) => {
                        write(remote, &old.wrapping_add(operand).to_ne_bytes())
                    }
                    (sys::WR_ATOMIC_CMP_AND_SWP, Some(old)) if old == operand => {
                        write(remote, &request.swap.to_ne_bytes())
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}
