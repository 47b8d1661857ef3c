//! The functions that are not offered. They are exported so that no handle of ours reaches the real UCX.

use crate::status::{Outcome, unsupported};

/// Their arguments are never looked at.
macro_rules! refuse {
    ($($name:ident -> $result:ty = $make:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $result {
            $make(unsupported(stringify!($name)))
        }
    )*};
}

refuse! {
    ucp_ep_evaluate_perf -> i8 = i8::from;
    ucp_ep_modify_nb -> Outcome = Outcome::of;
    ucp_device_local_mem_list_create -> i8 = i8::from;
    ucp_device_remote_mem_list_create -> i8 = i8::from;
    ucp_device_mem_list_release -> () = |_| ();
    ucp_device_get_mem_list_length -> u32 = |_| 0;
    ucp_device_counter_init -> i8 = i8::from;
    ucp_device_counter_read -> u64 = |_| 0;
}
