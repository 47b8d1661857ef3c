//! Tensors that travel with their names, types and shapes.

use std::ffi::{CString, c_char, c_void};

use weftline::raw::Foreign;
use weftline::tensor::{MAX_AXES, Received, Receiving, Spec};
use weftline::{Buffer, Error, Filter, Result};

use crate::address::{WEFTLINE_ANY_PEER, one_peer, weftline_peer};
use crate::body::Mover;
use crate::boundary::{bytes, call, create, free, given, offer, slice, text, wait};
use crate::completion::weftline_envelope;
use crate::endpoint::weftline_endpoint;
use crate::options::{WEFTLINE_ASYNC, weftline_options};
use crate::status::weftline_status;

/// A dense tensor.
#[repr(C)]
pub struct weftline_tensor {
    /// Its name. A lone tensor's is empty or null.
    pub name: *const c_char,
    /// The type of its elements, as NumPy and PyTorch name it: `"bool"`, `"int64"`, `"bfloat16"`.
    pub dtype: *const c_char,
    /// How many axes it has, up to 64.
    pub axes: usize,
    /// Its extent along each.
    pub shape: *const u64,
    /// Its axes as they lie in memory, from the outermost. Null is C order.
    pub order: *const u8,
    /// Its first byte.
    pub start: *mut c_void,
}

/// Tensors that were received into new memory, which this owns.
pub struct weftline_tensors {
    list: Vec<weftline_tensor>,
    _kept: (Vec<Spec>, Vec<[CString; 2]>, Vec<Vec<u8>>),
}

impl weftline_tensor {
    /// # Safety
    /// The contract.
    unsafe fn spec(&self) -> Result<Spec> {
        if self.axes > MAX_AXES {
            return Err(Error::Invalid(format!(
                "a tensor has {} axes, and the limit is {MAX_AXES}",
                self.axes
            )));
        }
        // SAFETY: the contract.
        unsafe {
            let name = if self.name.is_null() { "" } else { text(self.name, "name")? };
            let spec = Spec::new(name, text(self.dtype, "dtype")?, slice(self.shape, self.axes, "shape")?);
            Ok(if self.order.is_null() {
                spec
            } else {
                spec.in_order(slice(self.order, self.axes, "order")?)
            })
        }
    }
}

/// # Safety
/// The contract.
unsafe fn blocking(options: *const weftline_options) -> Result<weftline_options> {
    // SAFETY: the contract.
    Some(unsafe { weftline_options::read(options) }?)
        .filter(|options| !options.has(WEFTLINE_ASYNC))
        .ok_or_else(|| Error::Invalid("tensors take no WEFTLINE_ASYNC".into()))
}

/// # Safety
/// The contract.
unsafe fn lend(
    endpoint: &weftline_endpoint,
    (tensors, count): (*const weftline_tensor, usize),
    options: &weftline_options,
) -> Result<(Vec<Spec>, Buffer)> {
    let (mut specs, mut parts, post) = (Vec::new(), Vec::new(), options.post());
    // SAFETY: the contract.
    unsafe {
        for tensor in slice(tensors, count, "tensors")? {
            let spec = tensor.spec()?;
            parts.push(bytes(tensor.start, spec.len()?, "start")?);
            specs.push(spec);
        }
        Ok((specs, Foreign::gathered(endpoint.shared(), &parts, (post.location, post.after), None).into()))
    }
}

fn filter(source: weftline_peer, tag: u64, options: &weftline_options) -> Result<Filter> {
    let filter = Filter::tag(tag).mask(!options.ignore);
    Ok(if source == WEFTLINE_ANY_PEER { filter } else { filter.peer(one_peer(source)?) })
}

/// # Safety
/// `envelope` is null or valid.
unsafe fn receive(
    endpoint: &weftline_endpoint,
    receiving: Receiving,
    envelope: *mut weftline_envelope,
) -> Result<(Vec<Spec>, Buffer)> {
    let Received { result, manifest, buffer, .. } = wait(receiving, endpoint.timeout())?;
    if let Ok(message) | Err(Error::TooLong { envelope: message, .. }) = result {
        // SAFETY: as the caller says.
        unsafe { offer(envelope, message.into()) };
    }
    result.map(|_| (manifest.specs, buffer))
}

/// Sends `count` tensors as one message, which only a receive of tensors takes. It blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_send_tensors(
    endpoint: *mut weftline_endpoint,
    to: weftline_peer,
    tag: u64,
    tensors: *const weftline_tensor,
    count: usize,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract; and the mover lets go of the memory, however the send ends.
    call(|| unsafe {
        let endpoint = given(endpoint, "endpoint")?;
        let (specs, buffer) = lend(endpoint, (tensors, count), &blocking(options)?)?;
        let mover = Mover { endpoint: endpoint.shared().clone(), timeout: endpoint.timeout() };
        mover
            .see_through(mover.endpoint.send_tensors(one_peer(to)?, tag, specs, buffer), std::ptr::null_mut())
    })
}

/// Receives just these tensors, in this order. Any others are `WEFTLINE_INVALID`, with an error that says
/// how they differ, and still wait. `envelope` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_recv_tensors_into(
    endpoint: *mut weftline_endpoint,
    source: weftline_peer,
    tag: u64,
    tensors: *const weftline_tensor,
    count: usize,
    options: *const weftline_options,
    envelope: *mut weftline_envelope,
) -> weftline_status {
    // SAFETY: the contract; and a receive lets go of its memory when it is dropped.
    call(|| unsafe {
        let (endpoint, options) = (given(endpoint, "endpoint")?, blocking(options)?);
        let (specs, buffer) = lend(endpoint, (tensors, count), &options)?;
        let receiving = endpoint.shared().recv_tensors_into(filter(source, tag, &options)?, specs, buffer);
        receive(endpoint, receiving, envelope).map(drop)
    })
}

/// Receives tensors of up to `max_len` bytes in all, into new memory on the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_recv_tensors(
    endpoint: *mut weftline_endpoint,
    source: weftline_peer,
    tag: u64,
    max_len: usize,
    options: *const weftline_options,
    envelope: *mut weftline_envelope,
    tensors: *mut *mut weftline_tensors,
) -> weftline_status {
    // A name that has a zero byte ends there, as any C string does.
    let terminated = |text: &str| CString::new(text.split('\0').next().unwrap_or("")).unwrap_or_default();
    // SAFETY: the contract.
    unsafe {
        create(tensors, "tensors", || {
            let endpoint = given(endpoint, "endpoint")?;
            let receiving =
                endpoint.shared().recv_tensors(filter(source, tag, &blocking(options)?)?, max_len);
            let (specs, buffer) = receive(endpoint, receiving, envelope)?;
            let Buffer::Parts(mut parts) = buffer else { unreachable!("it makes a vector for each") };
            let texts =
                Vec::from_iter(specs.iter().map(|spec| [terminated(&spec.name), terminated(&spec.dtype)]));
            let list = specs.iter().zip(&texts).zip(&mut parts).map(|((spec, [name, dtype]), part)| {
                weftline_tensor {
                    name: name.as_ptr(),
                    dtype: dtype.as_ptr(),
                    axes: spec.shape.len(),
                    shape: spec.shape.as_ptr(),
                    order: spec.order.as_ptr(),
                    start: part.as_mut_ptr().cast(),
                }
            });
            Ok(weftline_tensors { list: list.collect(), _kept: (specs, texts, parts) })
        })
    }
}

/// The tensors, which last until `weftline_tensors_free`. `count` gets how many there are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_tensors_list(
    tensors: *const weftline_tensors,
    count: *mut usize,
) -> *const weftline_tensor {
    // SAFETY: the contract.
    unsafe {
        let list = tensors.as_ref().map_or(&[][..], |tensors| &tensors.list);
        offer(count, list.len());
        list.as_ptr()
    }
}

/// Frees tensors and their memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_tensors_free(tensors: *mut weftline_tensors) {
    // SAFETY: the contract.
    unsafe { free(tensors) }
}
