//! Endpoints and listeners.

use std::ffi::CString;
use std::sync::{Mutex, PoisonError};

use super::worker::unpacked_address;
use super::{File, Out, name_of, socket_of, storage_of};
use crate::abi::*;
use crate::status::{Outcome, call, explain, guard, invalid, operation, unsupported};
use crate::worker::{ConnectionRequest, Endpoint, Listener, Settings, Worker};

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_create(
    worker: &Worker,
    params: Masked<'_, ucp_ep_params_t>,
    endpoint: Out<'_, *const c_void>,
) -> Status {
    call(|| {
        let _entered = worker.enter();
        let (name, flags) =
            (get!(params.name if UCP_EP_PARAM_FIELD_NAME), get!(params.flags if UCP_EP_PARAM_FIELD_FLAGS));
        let has_flag = |flag| flags.is_some_and(|flags| u64::from(flags) & flag != 0);
        let handler = get!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER);
        // In UCX the two are one field.
        let user_data = get!(params.user_data if UCP_EP_PARAM_FIELD_USER_DATA);
        let user_data = user_data.or(handler.map(|handler| handler.arg)).unwrap_or_default();
        // SAFETY: the manual makes it a string.
        let name = unsafe { name_of(name) };
        let settings = Settings { is_callers: true, handler, user_data, name, sockets: None };
        let made = if let Some(request) = get!(params.conn_request if UCP_EP_PARAM_FIELD_CONN_REQUEST) {
            // SAFETY: a listener's handler was given it, and it is not used again.
            worker.accept(&*unsafe { Box::from_raw(request.cast()) }, settings)
        } else if let Some(socket) = get!(params.sockaddr if UCP_EP_PARAM_FIELD_SOCK_ADDR) {
            // SAFETY: the manual makes it a socket address.
            let socket = unsafe { socket_of(socket) }?;
            worker.dial(socket, has_flag(UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID), settings)?
        } else {
            let packed = get!(params.address if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
            // SAFETY: the manual makes it a worker's address.
            let packed = packed.and_then(|packed| unsafe { packed.as_ref() });
            let address = unpacked_address(
                packed.ok_or_else(|| invalid("an endpoint needs an address or a request"))?,
            )?;
            if has_flag(UCP_EP_PARAMS_FLAGS_NO_LOOPBACK) && address == worker.shared().address() {
                return Err(unsupported("UCP_EP_PARAMS_FLAGS_NO_LOOPBACK"));
            }
            worker.endpoint_to(&address, settings)
        };
        endpoint.write(made.handle());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nbx(endpoint: *const Endpoint, param: Param<'_>) -> Outcome {
    operation(|| {
        // SAFETY: it is a handle. It comes as no reference, since this call frees it.
        let worker = unsafe { &*endpoint }.worker();
        let _entered = worker.enter();
        // SAFETY: as above.
        let endpoint = unsafe { &*endpoint }.shared();
        Ok(worker.close(&endpoint, param.has_flag(UCP_EP_CLOSE_FLAG_FORCE), param))
    })
}

/// A string that lasts as long as the process. There are as many as there are links.
fn lasting(text: &str) -> *const c_char {
    static KEPT: Mutex<std::collections::BTreeSet<CString>> = Mutex::new(std::collections::BTreeSet::new());
    let (mut kept, text) =
        (KEPT.lock().unwrap_or_else(PoisonError::into_inner), CString::new(text).unwrap_or_default());
    kept.insert(text.clone());
    kept.get(&text).map_or(std::ptr::null(), |text| text.as_ptr())
}

fn paths_of(endpoint: &Endpoint) -> Vec<weftline::Path> {
    endpoint.peer.get().map_or(Vec::new(), |peer| endpoint.worker().shared().paths(peer))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_query(endpoint: &Endpoint, attr: Masked<'_, ucp_ep_attr_t>) -> Status {
    call(|| {
        let _entered = endpoint.worker().enter();
        let Settings { name, user_data, sockets, .. } = endpoint.settings.get();
        let socket =
            |side: usize| sockets.map(|sockets| storage_of(sockets[side])).ok_or(UCS_ERR_NOT_CONNECTED);
        set!(attr.name = name, if UCP_EP_ATTR_FIELD_NAME);
        set!(attr.user_data = user_data, if UCP_EP_ATTR_FIELD_USER_DATA);
        set!(attr.local_sockaddr = socket(0)?, if UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR);
        set!(attr.remote_sockaddr = socket(1)?, if UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR);
        let Some(list) = get!(attr.transports if UCP_EP_ATTR_FIELD_TRANSPORTS) else { return Ok(()) };
        let mut links = Vec::from_iter(paths_of(endpoint).into_iter().map(|path| path.link));
        links.truncate(list.num_entries as usize);
        for (index, link) in links.iter().enumerate() {
            let entry =
                ucp_transport_entry_t { transport_name: c"weftline".as_ptr(), device_name: lasting(link) };
            let len = list.entry_size.min(size_of_val(&entry));
            // SAFETY: the caller has room for that many entries of that size.
            unsafe { list.entries.add(index * list.entry_size).copy_from((&raw const entry).cast(), len) };
        }
        set!(attr.transports = ucp_transports_t { num_entries: links.len() as c_uint, ..list }, if UCP_EP_ATTR_FIELD_TRANSPORTS);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(endpoint: &Endpoint, file: File) {
    guard((), || {
        let _entered = endpoint.worker().enter();
        file.print("UCP endpoint on Weftline");
        paths_of(endpoint).iter().for_each(|path| file.print(&format!("{}: {}", path.link, path.route)));
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_create(
    worker: &Worker,
    params: Masked<'_, ucp_listener_params_t>,
    listener: Out<'_, *const Listener>,
) -> Status {
    call(|| {
        let _entered = worker.enter();
        let on_request =
            get!(params.conn_handler if UCP_LISTENER_PARAM_FIELD_CONN_HANDLER).filter(|it| it.cb.is_some());
        let on_endpoint = get!(params.accept_handler if UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER)
            .filter(|it| it.cb.is_some());
        let socket = get!(params.sockaddr if UCP_LISTENER_PARAM_FIELD_SOCK_ADDR);
        let Some(socket) = socket.filter(|_| on_request.is_some() != on_endpoint.is_some()) else {
            return Err(invalid("a listener needs a socket address, and one of its two handlers"));
        };
        // SAFETY: the manual makes it a socket address.
        let inner = worker.shared().listen(unsafe { socket_of(socket) }?, None).map_err(explain)?;
        listener.write(worker.listen(Listener { worker, inner, on_request, on_endpoint }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_destroy(listener: *const Listener) {
    guard((), || {
        // SAFETY: it is a handle, which its worker outlives.
        let worker = unsafe { &*(*listener).worker };
        let _entered = worker.enter();
        worker.unlisten(listener);
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_query(listener: &Listener, attr: Masked<'_, ucp_listener_attr_t>) -> Status {
    set!(attr.sockaddr = storage_of(listener.inner.local_addr()), if UCP_LISTENER_ATTR_FIELD_SOCKADDR);
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_reject(listener: &Listener, request: Box<ConnectionRequest>) -> Status {
    call(|| {
        // SAFETY: a worker outlives its listeners.
        let worker = unsafe { &*listener.worker };
        let _entered = worker.enter();
        worker.reject(&request);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_conn_request_query(
    request: &ConnectionRequest,
    attr: Masked<'_, ucp_conn_request_attr_t>,
) -> Status {
    set!(attr.client_address = storage_of(request.sockets[1]), if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR);
    set!(attr.client_id = request.client_id, if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID);
    UCS_OK
}
