//! NVTX's injection hook: each copy of NVTX in the process hands over its tables of functions to fill.
//!
//! Every function here trusts its arguments to be as `nvToolsExt.h` requires.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::{Mutex, PoisonError};

use libc::wchar_t;
use weftline_trace::{self as trace, RangeId};

use crate::{bytes_of, level};

const CALLBACKS_TABLE: u32 = 1;
const CORE_MODULE: c_uint = 1;
const DOMAIN_MODULE: c_uint = 5;

#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: unsafe extern "C" fn(c_uint, &mut *const *mut *const (), &mut c_uint) -> c_int,
}

/// `nvtxEventAttributes_t`.
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    category_colour_and_payload: [u32; 7],
    message_type: i32,
    message: *const c_void,
}

/// The handle of a domain or of a registered string.
type Handle = Option<&'static Vec<u8>>;

/// The same name always gets the same handle, since each library creates its domains anew.
fn handle(name: &[u8]) -> Handle {
    static NAMES: Mutex<BTreeMap<&[u8], &Vec<u8>>> = Mutex::new(BTreeMap::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    names.get(name).copied().or_else(|| {
        let kept: &Vec<u8> = Box::leak(Box::new(name.to_vec()));
        Some(*names.entry(kept).or_insert(kept))
    })
}

fn stack(domain: Handle) -> u64 {
    domain.map_or(0, |name| std::ptr::from_ref(name).addr() as u64)
}

unsafe fn narrow(text: *const wchar_t) -> Vec<u8> {
    if text.is_null() {
        return Vec::new();
    }
    // SAFETY: it ends in a zero.
    let letters = unsafe { std::slice::from_raw_parts(text, libc::wcslen(text)) };
    let letter = |&code| char::from_u32(u32::from_ne_bytes(wchar_t::to_ne_bytes(code))).unwrap_or('\u{fffd}');
    letters.iter().map(letter).collect::<String>().into()
}

/// An event's message, after its domain's name if it has one.
unsafe fn name<'a>(domain: Handle, event: *const Attributes) -> Cow<'a, [u8]> {
    // SAFETY: its size says whether it reaches as far as the message, and its type what that is.
    let message: Cow<'_, [u8]> = unsafe {
        let is_whole = !event.is_null() && usize::from((*event).size) >= size_of::<Attributes>();
        match is_whole.then(|| ((*event).message_type, (*event).message)) {
            Some((1, text)) => bytes_of(text.cast()).into(),
            Some((2, text)) => narrow(text.cast()).into(),
            Some((3, handle)) => handle.cast::<Vec<u8>>().as_ref().map_or(&[][..], |text| text).into(),
            _ => Cow::default(),
        }
    };
    match domain {
        Some(domain) => [domain, &b": "[..], &message].concat().into(),
        None => message,
    }
}

/// Makes a C function of each closure, and pairs it with its place in the table.
macro_rules! functions {
    ($($index:literal => |$($argument:ident: $type:ty),*| -> $output:ty $body:block)*) => {
        [$(($index, {
            unsafe extern "C" fn function($($argument: $type),*) -> $output {
                #[allow(unused_unsafe)]
                // SAFETY: as the module says.
                unsafe { $body }
            }
            function as *const ()
        })),*]
    };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(
    export_table: unsafe extern "C" fn(u32) -> *const Callbacks,
) -> c_int {
    type Event = *const Attributes;
    let core = functions! {
        1 => |event: Event| -> () { trace::mark(name(None, event)) }
        2 => |text: *const c_char| -> () { trace::mark(bytes_of(text)) }
        3 => |text: *const wchar_t| -> () { trace::mark(narrow(text)) }
        4 => |event: Event| -> u64 { trace::start_range(name(None, event)).0 }
        5 => |text: *const c_char| -> u64 { trace::start_range(bytes_of(text)).0 }
        6 => |text: *const wchar_t| -> u64 { trace::start_range(narrow(text)).0 }
        7 => |id: u64| -> () { trace::stop_range(RangeId(id)) }
        8 => |event: Event| -> c_int { level(Some(trace::push_range(name(None, event)))) }
        9 => |text: *const c_char| -> c_int { level(Some(trace::push_range(bytes_of(text)))) }
        10 => |text: *const wchar_t| -> c_int { level(Some(trace::push_range(narrow(text)))) }
        11 => | | -> c_int { level(trace::pop_range()) }
    };
    let domains = functions! {
        1 => |domain: Handle, event: Event| -> () { trace::mark(name(domain, event)) }
        2 => |domain: Handle, event: Event| -> u64 { trace::start_range(name(domain, event)).0 }
        3 => |_domain: Handle, id: u64| -> () { trace::stop_range(RangeId(id)) }
        4 => |domain: Handle, event: Event| -> c_int {
            level(Some(trace::push_range_on(stack(domain), name(domain, event))))
        }
        5 => |domain: Handle| -> c_int { level(trace::pop_range_on(stack(domain))) }
        10 => |_domain: Handle, text: *const c_char| -> Handle { handle(bytes_of(text)) }
        11 => |_domain: Handle, text: *const wchar_t| -> Handle { handle(&narrow(text)) }
        12 => |text: *const c_char| -> Handle { handle(bytes_of(text)) }
        13 => |text: *const wchar_t| -> Handle { handle(&narrow(text)) }
    };
    // SAFETY: NVTX returns null, or a table that lasts as long as it does.
    let Some(callbacks) = (unsafe { export_table(CALLBACKS_TABLE).as_ref() }) else { return 0 };
    for (module, functions) in [(CORE_MODULE, &core[..]), (DOMAIN_MODULE, &domains)] {
        let (mut table, mut len) = (std::ptr::null(), 0);
        // SAFETY: it writes only these two.
        if unsafe { (callbacks.module_table)(module, &mut table, &mut len) } != 0 {
            for &(index, function) in functions.iter().filter(|(index, _)| *index < len as usize) {
                // SAFETY: the table has `len` places, each null or pointing to a function of that type.
                unsafe { table.add(index).read().as_mut().into_iter().for_each(|place| *place = function) };
            }
        }
    }
    1
}
