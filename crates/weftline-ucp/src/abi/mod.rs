//! UCP's binary interface as of 1.22, declared here so that building needs no UCX. Names are UCX's own.
//!
//! Its structs grow at the end, under a mask that says which fields are there. So one is never borrowed or copied
//! whole: [`get!`] and [`set!`] touch a field only if its bit is set.
#![allow(non_camel_case_types)]

mod constants;
mod structs;

pub use std::ffi::{c_char, c_int, c_uint, c_void};
use std::marker::PhantomData;

pub use constants::*;
pub use structs::*;

/// A struct with a mask, which lasts for `'a`. Only C, or [`Masked::new`], can make one.
#[repr(transparent)]
pub struct Masked<'a, T>(*mut T, PhantomData<&'a mut T>);

impl<T> Clone for Masked<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Masked<'_, T> {}

impl<'a, T> Masked<'a, T> {
    pub fn new(whole: &'a mut T) -> Self {
        Self(whole, PhantomData)
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut T {
        self.0
    }
}

/// What every struct with a mask starts with.
pub trait HasMask {
    type Mask: Copy + Into<u64>;
}

impl<T: HasMask> Masked<'_, T> {
    /// Whether any of these bits is set.
    #[inline(always)]
    pub fn has(self, bits: u64) -> bool {
        // SAFETY: the mask comes first, in every version.
        unsafe { self.0.cast::<T::Mask>().read() }.into() & bits != 0
    }
}

/// A field of a [`Masked`] struct, if its bit is set.
macro_rules! get {
    ($masked:ident . $field:ident if $bit:expr) => {
        // SAFETY: the bit says that the field is there.
        $masked.has($bit).then(|| unsafe { (*$masked.as_ptr()).$field })
    };
}

/// Writes a field of a [`Masked`] struct, if its bit asks for it.
macro_rules! set {
    ($masked:ident . $field:ident = $value:expr, if $bit:expr) => {
        if $masked.has($bit) {
            let value = $value;
            // SAFETY: the bit says that the field is there.
            unsafe { (*$masked.as_ptr()).$field = value };
        }
    };
}

pub(crate) use {get, set};

impl ucp_request_param_t {
    #[inline(always)]
    pub fn none() -> Self {
        // SAFETY: its fields are numbers and raw pointers.
        unsafe { std::mem::zeroed() }
    }

    /// With these bits in its mask too.
    #[inline(always)]
    pub fn with(self, bits: u64) -> Self {
        Self { op_attr_mask: self.op_attr_mask | bits as u32, ..self }
    }

    #[inline(always)]
    pub fn with_datatype(self, datatype: u64) -> Self {
        Self { datatype, ..self.with(UCP_OP_ATTR_FIELD_DATATYPE) }
    }
}

/// The parameters of an operation.
pub type Param<'a> = Masked<'a, ucp_request_param_t>;

impl Param<'_> {
    #[inline(always)]
    pub fn has_flag(self, flag: u64) -> bool {
        get!(self.flags if UCP_OP_ATTR_FIELD_FLAGS).is_some_and(|flags| u64::from(flags) & flag != 0)
    }
}

#[cfg(test)]
#[test]
fn layouts_and_constants_match_the_headers() {
    let all = [constants::facts(), structs::facts()].concat();
    if let Err(complaints) = weftline_testkit::check_c_facts(&["ucp/api/ucp.h"], &all) {
        panic!("{complaints}");
    }
}
