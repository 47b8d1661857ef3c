//! libfabric's binary interface as of 1.17, declared here so that building needs no libfabric.
//!
//! Later versions only append fields. Names are libfabric's own, so that its manual applies.
#![allow(non_camel_case_types, missing_docs)]

/// Declares C structs, and for the layout test a list of C expressions with the values they must have.
macro_rules! c_structs {
    ($(struct $name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type,)* }
        )*

        #[cfg(test)]
        pub(super) fn facts() -> Vec<weftline_testkit::CFact> {
            use weftline_testkit::CFact;
            let mut facts = Vec::new();
            $(
                let name = concat!("struct ", stringify!($name));
                facts.push(CFact::new(format!("sizeof({name}) >= {}", size_of::<$name>()), 1));
                $(
                    let field = stringify!($field).trim_start_matches("r#");
                    let offset = std::mem::offset_of!($name, $field);
                    facts.extend(CFact::of_field(name, field, offset, size_of::<$type>()));
                )*
            )*
            facts
        }
    };
}

/// Declares constants, and for the layout test a list of their names and values.
macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) fn facts() -> Vec<weftline_testkit::CFact> {
            vec![$($(weftline_testkit::CFact::new(stringify!($name), $name as i128),)*)*]
        }
    };
}

mod constants;
mod structs;
mod tables;

pub use constants::*;
#[cfg(unix)]
pub use libc::iovec;
pub use std::ffi::{c_char, c_int, c_void};
pub use structs::*;
pub use tables::*;

pub type fi_addr_t = u64;

/// Windows has none, so libfabric declares it.
#[cfg(windows)]
#[repr(C)]
#[derive(Clone, Copy)]
pub struct iovec {
    pub iov_base: *mut c_void,
    pub iov_len: usize,
}

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

#[cfg(test)]
#[test]
fn layouts_and_constants_match_the_headers() {
    let headers =
        ["rdma/fabric.h", "rdma/fi_atomic.h", "rdma/fi_cm.h", "rdma/fi_tagged.h", "rdma/providers/fi_prov.h"];
    let all = [constants::facts(), structs::facts(), tables::facts()].concat();
    if let Err(complaints) = weftline_testkit::check_c_facts(&headers, &all) {
        panic!("{complaints}");
    }
}
