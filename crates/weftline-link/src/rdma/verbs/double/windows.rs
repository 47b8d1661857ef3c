//! The double's memory windows. One that is bound is a region, under the key that it has for now.

use std::ffi::c_int;

use super::{Region, get, object, set, status, sys};

pub extern "C" fn allocate(domain: *mut sys::Pd, kind: u32) -> *mut sys::Mw {
    object(|world| {
        let context = get(domain).context;
        world
            .require(kind == sys::MW_TYPE_1 && world.adapter(context.addr()).has_windows, "no such window")?;
        Ok(world.create(sys::Mw { context, ..Default::default() }, &[domain.addr()]))
    })
}

pub extern "C" fn bind(pair: *mut sys::Qp, window: *mut sys::Mw, wish: *mut sys::MwBind) -> c_int {
    status(|world| {
        let (qp_num, before, wish) = (get(pair).qp_num, get(window), get(wish));
        let (context, state) = (before.context.addr(), &world.pairs[&qp_num]);
        let (queue, is_ready) = (state.completions, state.attributes.qp_state == sys::QPS_RTS);
        world.require(is_ready, "a window is bound through a pair that cannot send")?;
        world.regions.remove(&!before.rkey);
        let (key, parents) = (world.number(), world.parents.get_mut(&window.addr()).unwrap());
        parents.truncate(1);
        if wish.length > 0 {
            parents.push(wish.mr.addr());
            let is_inside =
                world.allows(context, get(wish.mr).lkey, wish.addr, wish.length as u32, sys::ACCESS_MW_BIND);
            world.require(is_inside, "a window outside a registration that takes one")?;
            let range = wish.addr as usize..(wish.addr + wish.length) as usize;
            world.regions.insert(key, Region { context, range, access: wish.access });
        }
        set(window, sys::Mw { rkey: !key, ..before });
        world.complete(queue, sys::Completion { qp_num, ..Default::default() }, Vec::new());
        Ok(())
    })
}

pub extern "C" fn free(window: *mut sys::Mw) -> c_int {
    status(|world| {
        world.regions.remove(&!get(window).rkey);
        world.destroy(window)
    })
}
