//! libfabric's binary interface as of 1.17, declared here so that building needs no libfabric.
//!
//! Later versions only append fields. Names are libfabric's own, so that its manual applies.
#![allow(non_camel_case_types)]

/// Declares C structs, and for the layout test a list of C expressions with the values they must have.
macro_rules! c_structs {
    ($(struct $name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type,)* }
        )*

        #[cfg(test)]
        pub(super) fn facts() -> Vec<(String, i128)> {
            let mut facts = Vec::new();
            $(
                let name = concat!("struct ", stringify!($name));
                facts.push((format!("sizeof({name}) >= {}", size_of::<$name>()), 1));
                $(
                    let field = stringify!($field).trim_start_matches("r#");
                    let offset = std::mem::offset_of!($name, $field);
                    facts.push((format!("offsetof({name}, {field})"), offset as i128));
                    facts.push((format!("sizeof((({name} *)0)->{field})"), size_of::<$type>() as i128));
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
        pub(super) fn facts() -> Vec<(String, i128)> {
            vec![$($((stringify!($name).to_owned(), $name as i128),)*)*]
        }
    };
}

mod constants;
mod structs;
mod tables;

pub use constants::*;
pub use std::ffi::{c_char, c_int, c_void};
pub use structs::*;
pub use tables::*;

pub type fi_addr_t = u64;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    /// Has the C compiler check `facts` against libfabric's headers, which `CPATH` can choose.
    fn check(facts: &[(String, i128)]) -> Result<(), String> {
        let mut source = String::new();
        for header in ["fabric", "fi_atomic", "fi_cm", "fi_tagged", "providers/fi_prov"] {
            source += &format!("#include <rdma/{header}.h>\n");
        }
        for (expression, value) in facts {
            let value = *value as u64;
            source += &format!("_Static_assert(({expression}) == {value}u, \"{expression}\");\n");
        }
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-w", "-xc", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("this test needs a C compiler and libfabric's headers");
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = compiler.wait_with_output().unwrap();
        if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
    }

    #[test]
    fn layouts_and_constants_match_the_headers() {
        let facts = [super::constants::facts(), super::structs::facts(), super::tables::facts()].concat();
        if let Err(complaints) = check(&facts) {
            panic!("{complaints}");
        }
    }

    #[test]
    fn a_wrong_offset_is_caught() {
        let complaints = check(&[("offsetof(struct fi_info, caps)".into(), 16)]).unwrap_err();
        assert!(complaints.contains("offsetof(struct fi_info, caps)"), "{complaints}");
    }
}
