//! The fabric: the parent of domains, event queues and passive endpoints.

use std::sync::Arc;

use crate::abi::*;
use crate::boundary::*;
use crate::{domain, eq, passive, sets};

/// Each child holds a reference, which is what keeps it from being closed.
pub struct Fabric {
    /// The address of its `fid_fabric`.
    handle: std::sync::OnceLock<usize>,
}

impl Private for Arc<Fabric> {
    type Public = fid_fabric;
    const CLASS: usize = FI_CLASS_FABRIC;
    const OPS: &'static fi_ops = &only_close(close);
}

const OPS: &fi_ops_fabric = &fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: domain::open,
    passive_ep: passive::open,
    eq_open: eq::open,
    wait_open: sets::open_wait_set,
    trywait: sets::trywait,
};

impl Fabric {
    /// The version that the program was written for, which decides how long its structs are.
    pub fn api_version(&self) -> u32 {
        // SAFETY: the handle lives while it has children, and libfabric wrote the field before it had any.
        self.handle.get().map_or(0, |&handle| unsafe { (*(handle as *const fid_fabric)).api_version })
    }
}

pub unsafe extern "C" fn open(
    attributes: *mut fi_fabric_attr,
    opened: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    let (attributes, opened) = unsafe { (&*attributes, &mut *opened) };
    status(|| {
        let fabric = Arc::new(Fabric { handle: Default::default() });
        let api_version = attributes.api_version;
        *opened =
            fabric.clone().publish(fid_fabric { fid: Arc::<Fabric>::fid(context), ops: OPS, api_version });
        fabric.handle.get_or_init(|| *opened as usize);
        Ok(())
    })
}

unsafe extern "C" fn close(fabric: *mut fid) -> c_int {
    // SAFETY: the caller's contract.
    status(|| unsafe { close_parent::<Fabric>(fabric) })
}

/// Closes an object unless it has children.
///
/// # Safety
/// The caller's contract for `fi_close`.
pub unsafe fn close_parent<T>(handle: *mut fid) -> Result<()>
where
    Arc<T>: Private,
{
    // SAFETY: promised by the caller.
    require(Arc::strong_count(unsafe { Arc::<T>::of(handle) }) == 1, FI_EBUSY)?;
    // SAFETY: promised by the caller.
    drop(unsafe { Arc::<T>::free(handle) });
    Ok(())
}
