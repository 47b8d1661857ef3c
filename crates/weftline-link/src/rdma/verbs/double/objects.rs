//! The double's libibverbs: devices, and the making and unmaking of objects.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr;

use super::traffic::{self, Completions, Pair, Receives};
use super::{Context, Kind, Mailbox, Region, World, get, gid, lid, object, set, status, sys, windows, world};

pub const FUNCTIONS: sys::Functions = sys::Functions {
    ibv_get_device_list: list_devices,
    ibv_free_device_list: destroy_list,
    ibv_open_device: open_device,
    ibv_close_device: destroy,
    ibv_is_fork_initialized: fork_status,
    ibv_query_device: query_device,
    ibv_query_port: query_port,
    _ibv_query_gid_table: query_gids,
    ibv_query_pkey: query_partition,
    ibv_get_async_event: next_event,
    ibv_ack_async_event: acknowledge_event,
    ibv_wc_status_str: status_text,
    ibv_alloc_pd: create_domain,
    ibv_dealloc_pd: destroy,
    ibv_reg_mr: register,
    ibv_reg_dmabuf_mr: register_dma_buf,
    ibv_dereg_mr: deregister,
    ibv_create_comp_channel: create_channel,
    ibv_destroy_comp_channel: destroy,
    ibv_create_cq: create_completion_queue,
    ibv_destroy_cq: destroy,
    ibv_get_cq_event: next_notification,
    ibv_ack_cq_events: acknowledge_notifications,
    ibv_create_srq: create_shared_queue,
    ibv_destroy_srq: destroy_shared_queue,
    ibv_create_qp: create_pair,
    ibv_modify_qp: traffic::modify,
    ibv_destroy_qp: destroy_pair,
};

extern "C" fn destroy<T>(object: *mut T) -> c_int {
    status(|world| world.destroy(object))
}

extern "C" fn list_devices(count: *mut c_int) -> *mut *mut sys::Device {
    world(|world| {
        set(count, world.devices.len() as c_int);
        let list: [_; 8] = std::array::from_fn(|place| world.devices.get(place).copied().unwrap_or_default());
        world.create(list, &[]).cast()
    })
}

extern "C" fn destroy_list(list: *mut *mut sys::Device) {
    destroy(list);
}

extern "C" fn open_device(device: *mut sys::Device) -> *mut sys::Context {
    object(|world| {
        let place = world.devices.iter().position(|&known| known == device).unwrap();
        if !std::fs::exists(CStr::from_bytes_until_nul(&get(device).dev_path).unwrap().to_str().unwrap())
            .unwrap()
        {
            return Err(libc::ENODEV);
        }
        let events = Mailbox::new();
        let context = sys::Context {
            device,
            alloc_mw: Some(windows::allocate),
            bind_mw: Some(windows::bind),
            dealloc_mw: Some(windows::free),
            poll_cq: Some(traffic::poll),
            req_notify_cq: Some(traffic::arm),
            post_srq_recv: Some(traffic::post_shared_receives),
            post_send: Some(traffic::post_sends),
            post_recv: Some(traffic::post_receives),
            async_fd: events.descriptor(),
            num_comp_vectors: 1,
            // iWARP plays a driver from before the table of extensions.
            abi_compat: if world.adapters[place].kind == Kind::Iwarp { 0 } else { usize::MAX },
            ..Default::default()
        };
        let table = Box::into_raw(Box::new(sys::Extensions {
            query_device_ex: Some(query_device_extended),
            open_qp: Some(open_pair),
            create_qp_ex: Some(create_xrc_receiver),
            get_srq_num: Some(shared_queue_number),
            create_srq_ex: Some(create_xrc_queue),
            open_xrcd: Some(open_xrc_domain),
            close_xrcd: Some(destroy),
            sz: size_of::<sys::Extensions>(),
            context,
            ..Default::default()
        }));
        let context =
            table.wrapping_byte_add(std::mem::offset_of!(sys::Extensions, context)).cast::<sys::Context>();
        world.parents.insert(context.addr(), Vec::new());
        world.contexts.insert(context.addr(), Context { device: place, events });
        Ok(context)
    })
}

extern "C" fn fork_status() -> c_int {
    if world(|world| world.loses_pages_at_fork) { sys::FORK_DISABLED } else { 2 }
}

extern "C" fn query_device(context: *mut sys::Context, limits: *mut sys::DeviceAttr) -> c_int {
    let adapter = world(|world| world.adapter(context.addr()).clone());
    let is_not_iwarp = adapter.kind != Kind::Iwarp;
    let found = sys::DeviceAttr {
        max_qp_wr: adapter.max_requests,
        device_cap_flags: u32::from(adapter.has_xrc) * sys::DEVICE_XRC
            + u32::from(adapter.has_windows) * sys::DEVICE_MEM_WINDOW,
        max_cqe: 2048,
        max_mr: 4096,
        max_qp_rd_atom: traffic::MAX_READS.into(),
        max_qp_init_rd_atom: traffic::MAX_READS.into(),
        atomic_cap: is_not_iwarp.into(),
        max_srq: is_not_iwarp.into(),
        max_srq_wr: 1000,
        phys_port_cnt: 1,
        ..Default::default()
    };
    set(limits, found);
    0
}

extern "C" fn query_device_extended(
    context: *mut sys::Context,
    _: *const c_void,
    limits: *mut sys::DeviceAttrEx,
    _: usize,
) -> c_int {
    let operations = sys::ODP_SUPPORT_READ | sys::ODP_SUPPORT_WRITE;
    let odp_general_caps = world(|world| world.adapter(context.addr()).has_on_demand_paging).into();
    set(limits, sys::DeviceAttrEx { odp_general_caps, rc_odp_caps: operations, ..Default::default() });
    query_device(context, limits.cast())
}

extern "C" fn query_port(context: *mut sys::Context, _: u8, port: *mut sys::PortAttr) -> c_int {
    status(|world| {
        world.port_queries += 1;
        let adapter = world.adapter(context.addr());
        let is_infiniband = adapter.kind == Kind::InfiniBand;
        let found = sys::PortAttr {
            state: adapter.port_state,
            active_mtu: sys::MTU_4096,
            gid_tbl_len: 2,
            max_msg_sz: adapter.max_message,
            pkey_tbl_len: adapter.partitions.len() as u16,
            active_width: 2,
            active_speed: adapter.speed,
            lid: if is_infiniband { lid(world.contexts[&context.addr()].device) } else { 0 },
            link_layer: if is_infiniband { 1 } else { sys::LINK_LAYER_ETHERNET },
            ..Default::default()
        };
        set(port, found);
        Ok(())
    })
}

extern "C" fn query_gids(
    context: *mut sys::Context,
    table: *mut sys::GidEntry,
    _: usize,
    _: u32,
    _: usize,
) -> isize {
    let (kind, device) =
        world(|world| (world.adapter(context.addr()).kind, world.contexts[&context.addr()].device));
    let types: &[u32] =
        if kind == Kind::Roce { &[sys::GID_TYPE_ROCE_V1, sys::GID_TYPE_ROCE_V2] } else { &[0] };
    for (place, &gid_type) in types.iter().enumerate() {
        let entry = sys::GidEntry {
            gid: gid(kind, device),
            gid_index: place as u32,
            port_num: 1,
            gid_type,
            ndev_ifindex: 0,
        };
        set(table.wrapping_add(place), entry);
    }
    types.len() as isize
}

extern "C" fn query_partition(context: *mut sys::Context, _: u8, index: c_int, key: *mut u16) -> c_int {
    set(key, world(|world| world.adapter(context.addr()).partitions[index as usize]).to_be());
    0
}

extern "C" fn next_event(context: *mut sys::Context, event: *mut sys::AsyncEvent) -> c_int {
    status(|world| world.contexts.get_mut(&context.addr()).unwrap().events.pop().map(|next| set(event, next)))
}

extern "C" fn acknowledge_event(_: *mut sys::AsyncEvent) {}

extern "C" fn status_text(status: u32) -> *const c_char {
    match status {
        sys::WC_RETRY_EXC_ERR => c"transport retry counter exceeded".as_ptr(),
        sys::WC_REM_ACCESS_ERR => c"remote access error".as_ptr(),
        _ => c"other error".as_ptr(),
    }
}

extern "C" fn create_domain(context: *mut sys::Context) -> *mut sys::Pd {
    world(|world| world.create(sys::Pd { context }, &[context.addr()]))
}

fn is_read_only(address: usize) -> bool {
    let holds = |range: &str| {
        let bounds = range.split_once('-').unwrap();
        let [start, end] = [bounds.0, bounds.1].map(|bound| usize::from_str_radix(bound, 16).unwrap());
        (start..end).contains(&address)
    };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines()
        .filter_map(|line| line.split_once(' '))
        .any(|(range, rest)| rest.starts_with("r-") && holds(range))
}

extern "C" fn register(domain: *mut sys::Pd, addr: usize, length: usize, access: u32) -> *mut sys::Mr {
    object(|world| {
        let context = get(domain).context;
        let is_written = access & (sys::ACCESS_REMOTE_WRITE | sys::ACCESS_REMOTE_ATOMIC) != 0;
        world.require(
            !is_written || access & sys::ACCESS_LOCAL_WRITE != 0,
            "remote write without local write",
        )?;
        let needs_writing =
            access & (sys::ACCESS_LOCAL_WRITE | sys::ACCESS_MW_BIND) != 0 && is_read_only(addr);
        if access & sys::ACCESS_ON_DEMAND != 0 {
            world.require(!needs_writing, "a page fault would fail, and break its queue pair")?;
            world.require(world.adapter(context.addr()).has_on_demand_paging, "no on-demand paging")?;
        } else if needs_writing {
            return Err(libc::EFAULT);
        } else if world.longest_pin.is_some_and(|longest| length > longest) {
            return Err(libc::ENOMEM);
        }
        let key = world.number();
        world.regions.insert(key, Region { context: context.addr(), range: addr..addr + length, access });
        Ok(world.create(
            sys::Mr { context, addr, length, lkey: key, rkey: !key, ..Default::default() },
            &[domain.addr()],
        ))
    })
}

extern "C" fn register_dma_buf(
    domain: *mut sys::Pd,
    offset: u64,
    length: usize,
    address: u64,
    dma_buf: c_int,
    access: u32,
) -> *mut sys::Mr {
    let _ = world(|world| world.require(access & sys::ACCESS_MW_BIND == 0, "a dma-buf takes no window"));
    let congruent = offset % 4096 == address % 4096;
    if world(|world| world.require(congruent, "a dma-buf's offset and address differ within a page")).is_ok()
    {
        traffic::back_by(dma_buf, offset as usize, address as usize..address as usize + length);
    }
    register(domain, address as usize, length, access)
}

extern "C" fn deregister(region: *mut sys::Mr) -> c_int {
    world(|world| world.regions.remove(&get(region).lkey));
    destroy(region)
}

extern "C" fn create_channel(context: *mut sys::Context) -> *mut sys::CompChannel {
    world(|world| {
        let notifications = Mailbox::new();
        let channel =
            world.create(sys::CompChannel { context, fd: notifications.descriptor() }, &[context.addr()]);
        world.channels.insert(channel.addr(), notifications);
        channel
    })
}

extern "C" fn create_completion_queue(
    context: *mut sys::Context,
    room: c_int,
    _: usize,
    channel: *mut sys::CompChannel,
    _: c_int,
) -> *mut sys::Cq {
    object(|world| {
        world.require(room <= 2048, "completion queue beyond the device's limit")?;
        let queue = world.create(sys::Cq { context }, &[channel.addr()]);
        let state = Completions {
            room: room as usize,
            entries: VecDeque::new(),
            armed: false,
            channel: channel.addr(),
        };
        world.completion_queues.insert(queue.addr(), state);
        Ok(queue)
    })
}

/// A notification counts as an object, as its queue cannot be destroyed before it is acknowledged.
extern "C" fn next_notification(
    channel: *mut sys::CompChannel,
    queue: *mut *mut sys::Cq,
    _: *mut usize,
) -> c_int {
    status(|world| {
        let notified = world.channels.get_mut(&channel.addr()).unwrap().pop()?;
        set(queue, ptr::without_provenance_mut(notified));
        world.parents.insert(notified + 1, vec![notified]);
        Ok(())
    })
}

extern "C" fn acknowledge_notifications(queue: *mut sys::Cq, _: u32) {
    destroy(queue.wrapping_byte_add(1));
}

extern "C" fn open_xrc_domain(context: *mut sys::Context, wish: *mut sys::XrcdInitAttr) -> *mut sys::Xrcd {
    object(|world| {
        let sys::XrcdInitAttr { comp_mask, fd, oflags } = get(wish);
        world.require(
            comp_mask == 3 && oflags == libc::O_CREAT && world.adapter(context.addr()).has_xrc,
            "bad XRC domain",
        )?;
        // SAFETY: the caller holds the file open.
        let inode = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) }).unwrap().st_ino;
        let domain = world.create(sys::Xrcd { context }, &[context.addr()]);
        world.xrc_domains.insert(domain.addr(), (world.contexts[&context.addr()].device, inode));
        Ok(domain)
    })
}

extern "C" fn create_shared_queue(domain: *mut sys::Pd, wish: *mut sys::SrqInitAttrEx) -> *mut sys::Srq {
    let plain = sys::SrqInitAttrEx { pd: domain, xrcd: ptr::null_mut(), cq: ptr::null_mut(), ..get(wish) };
    object(|world| world.create_shared_queue(plain))
}

extern "C" fn create_xrc_queue(_: *mut sys::Context, wish: *mut sys::SrqInitAttrEx) -> *mut sys::Srq {
    object(|world| {
        world.require(get(wish).comp_mask == 15 && get(wish).srq_type == sys::SRQT_XRC, "bad XRC queue")?;
        world.create_shared_queue(get(wish))
    })
}

extern "C" fn shared_queue_number(queue: *mut sys::Srq, number: *mut u32) -> c_int {
    set(number, world(|world| world.shared_queues[&queue.addr()].number));
    0
}

extern "C" fn destroy_shared_queue(queue: *mut sys::Srq) -> c_int {
    world(|world| world.shared_queues.remove(&queue.addr()));
    destroy(queue)
}

extern "C" fn create_pair(domain: *mut sys::Pd, wish: *mut sys::QpInitAttrEx) -> *mut sys::Qp {
    object(|world| {
        let (context, wish) = (get(domain).context, get(wish));
        let adapter = world.adapter(context.addr()).clone();
        if wish.cap.max_inline_data > adapter.max_inline {
            return Err(libc::EINVAL);
        }
        let longest = wish.cap.max_send_wr.max(wish.cap.max_recv_wr);
        world.require(longest <= adapter.max_requests as u32, "queue pair beyond the device's limit")?;
        let is_whole = wish.qp_type == sys::QPT_RC && !wish.recv_cq.is_null();
        let only_sends = wish.qp_type == sys::QPT_XRC_SEND && wish.srq.is_null() && adapter.has_xrc;
        world.require(
            (is_whole || only_sends) && !wish.send_cq.is_null(),
            "queues do not fit the type of pair",
        )?;
        Ok(world.create_pair(context, wish, &[domain.addr(), wish.send_cq.addr(), wish.srq.addr()]))
    })
}

extern "C" fn create_xrc_receiver(context: *mut sys::Context, wish: *mut sys::QpInitAttrEx) -> *mut sys::Qp {
    object(|world| {
        let wish = get(wish);
        world.require(
            wish.qp_type == sys::QPT_XRC_RECV && wish.comp_mask == sys::QP_INIT_ATTR_XRCD,
            "bad XRC receiver",
        )?;
        Ok(world.create_pair(context, wish, &[wish.xrcd.addr()]))
    })
}

extern "C" fn open_pair(context: *mut sys::Context, wish: *mut sys::QpOpenAttr) -> *mut sys::Qp {
    object(|world| {
        let sys::QpOpenAttr { comp_mask, qp_num, xrcd, qp_type, .. } = get(wish);
        world.require(comp_mask == 15 && qp_type == sys::QPT_XRC_RECV, "bad request to open a pair")?;
        let domain = Some(world.xrc_domains[&xrcd.addr()]);
        world.pairs.get_mut(&qp_num).filter(|pair| pair.xrc_domain == domain).ok_or(libc::EINVAL)?.holders +=
            1;
        Ok(world.create(sys::Qp { context, qp_num, ..Default::default() }, &[xrcd.addr()]))
    })
}

extern "C" fn destroy_pair(handle: *mut sys::Qp) -> c_int {
    world(|world| {
        world.pairs.get_mut(&get(handle).qp_num).unwrap().holders -= 1;
        world.pairs.retain(|_, pair| pair.holders > 0);
    });
    destroy(handle)
}

impl World {
    fn create_shared_queue(&mut self, wish: sys::SrqInitAttrEx) -> Result<*mut sys::Srq, c_int> {
        let context = get(wish.pd).context;
        let fits = self.adapter(context.addr()).kind != Kind::Iwarp && wish.max_wr <= 1000;
        self.require(fits, "shared queue beyond the device's limit")?;
        let queue = self.create(sys::Srq { context }, &[wish.pd.addr(), wish.xrcd.addr(), wish.cq.addr()]);
        let receives = Receives {
            number: self.number(),
            room: wish.max_wr as usize,
            posted: VecDeque::new(),
            context: context.addr(),
            completions: wish.cq.addr(),
            xrc_domain: self.xrc_domains.get(&wish.xrcd.addr()).copied(),
        };
        self.shared_queues.insert(queue.addr(), receives);
        Ok(queue)
    }

    fn create_pair(
        &mut self,
        context: *mut sys::Context,
        wish: sys::QpInitAttrEx,
        parents: &[usize],
    ) -> *mut sys::Qp {
        let qp_num = self.number();
        let pair = Pair {
            kind: wish.qp_type,
            holders: 1,
            device: self.contexts[&context.addr()].device,
            context: context.addr(),
            sizes: wish.cap,
            completions: wish.send_cq.addr(),
            shared: wish.srq.addr(),
            xrc_domain: self.xrc_domains.get(&wish.xrcd.addr()).copied(),
            ..Pair::default()
        };
        self.pairs.insert(qp_num, pair);
        self.create(sys::Qp { context, qp_num, ..Default::default() }, parents)
    }
}
