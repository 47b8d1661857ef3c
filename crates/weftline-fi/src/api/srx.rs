//! The calls on a shared receive context.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use weftline::raw::Bytes;

use crate::abi::*;
use crate::boundary::*;
use crate::cq::{Failed, Origin};
use crate::domain::{Domain, Member, State};
use crate::endpoint::{bare_entry, check_parts};
use crate::failure::Failure;
use crate::pool::{Pool, Receive, Receives};

pub struct Srx(pub Member);

impl Private for Srx {
    type Public = fid_ep;
    const CLASS: usize = FI_CLASS_SRX_CTX;
    const OPS: &'static fi_ops = &fi_ops { control, ..only_close(close) };
}

const OPS: &fi_ops_ep = &fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel,
    getopt: absent5,
    setopt: absent5,
    tx_ctx: absent5,
    rx_ctx: absent5,
    rx_size_left: absent1,
    tx_size_left: absent1,
};

const MSG: &fi_ops_msg = &fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv,
    recvv,
    recvmsg,
    send: absent6,
    sendv: absent6,
    sendmsg: absent3,
    inject: absent4,
    senddata: absent7,
    injectdata: absent5,
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_rx_attr,
    opened: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    let (domain, attributes, opened) =
        unsafe { (Arc::<Domain>::of(domain), attributes.as_ref(), &mut *opened) };
    status(|| {
        let (caps, default_flags) =
            attributes.map_or((0, 0), |attributes| (attributes.caps, attributes.op_flags));
        require(caps & FI_TAGGED == 0 && default_flags & !FI_COMPLETION == 0, FI_ENOSYS)?;
        let pool = Pool { receives: Receives::default(), default_flags, endpoints: Vec::new() };
        let member = Member::new(domain, |state| state.bound.pools.insert(pool));
        let (cm, rma, tagged, atomic, collective) = (null(), null(), null(), null(), null_mut());
        *opened = Srx(member).publish(fid_ep {
            fid: Srx::fid(context),
            ops: OPS,
            msg: MSG,
            cm,
            rma,
            tagged,
            atomic,
            collective,
        });
        Ok(())
    })
}

unsafe extern "C" fn close(pool: *mut fid) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        unsafe { Srx::of(pool) }.0.remove(|bound| &mut bound.pools, |pool| pool.endpoints.is_empty())?;
        // SAFETY: the caller's contract.
        drop(unsafe { Srx::free(pool) });
        Ok(())
    })
}

/// It is ready from the start.
extern "C" fn control(_pool: *mut fid, command: c_int, _argument: *mut c_void) -> c_int {
    if command == FI_ENABLE { 0 } else { -FI_ENOSYS }
}

impl Srx {
    fn post(&self, parts: &[Bytes], context: *mut c_void, flags: Option<u64>) -> Result<usize> {
        require(flags.unwrap_or(0) & !(FI_COMPLETION | FI_MORE) == 0, FI_EBADFLAGS)?;
        check_parts(parts, 0)?;
        self.0.with(|State { endpoints, bound, .. }, index| {
            let pool = &mut bound.pools[index];
            pool.receives.push(Receive {
                parts: parts.to_vec(),
                context,
                flags: flags.unwrap_or(pool.default_flags),
            });
            // Only if the pool had run dry can a message be waiting. The endpoints take turns to go first.
            if pool.receives.len() == 1 {
                let first = pool.endpoints.len().min(1);
                pool.endpoints.rotate_left(first);
                for index in pool.endpoints.clone() {
                    endpoints[index]
                        .reliable()
                        .into_iter()
                        .for_each(|endpoint| endpoint.take_from_pool(bound));
                }
            }
        });
        Ok(0)
    }
}

unsafe extern "C" fn recv(
    pool: *mut fid_ep,
    start: *mut c_void,
    len: usize,
    _: *mut c_void,
    _: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the caller's contract.
    count(|| unsafe { Srx::of(pool) }.post(&[Bytes::new(start.cast(), len)], context, None))
}

unsafe extern "C" fn recvv(
    pool: *mut fid_ep,
    parts: *const iovec,
    _: *mut *mut c_void,
    len: usize,
    _: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the caller's contract.
    count(|| unsafe { Srx::of(pool).post(many(parts, len), context, None) })
}

unsafe extern "C" fn recvmsg(pool: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the caller's contract.
    count(|| unsafe {
        Srx::of(pool).post(many((*message).msg_iov, (*message).iov_count), (*message).context, Some(flags))
    })
}

/// The entry goes to the queue of one of its endpoints.
unsafe extern "C" fn cancel(pool: *mut fid, context: *mut c_void) -> isize {
    count(|| {
        // SAFETY: the caller's contract.
        unsafe { Srx::of(pool) }.0.with(|State { endpoints, bound, .. }, index| {
            let pool = &mut bound.pools[index];
            if let Some(number) = pool.receives.find(context) {
                let queue = pool
                    .endpoints
                    .iter()
                    .find_map(|&endpoint| endpoints[endpoint].own().rx.queue)
                    .ok_or(Errno(FI_ENOCQ))?;
                pool.receives.remove(number);
                let failure = Failure::new(FI_ECANCELED, weftline::Fault::Cancelled);
                bound.queues[queue].push_failed(
                    Failed { entry: bare_entry(FI_MSG | FI_RECV, context as u64), lost: 0, failure },
                    Origin::Unknown,
                );
            }
            Ok(0)
        })
    })
}
