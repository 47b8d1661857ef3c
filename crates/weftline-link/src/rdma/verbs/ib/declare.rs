//! Macros that declare C's structs, constants and functions, and let a test compare them with the headers.

/// Declares structs for which all zeros is a value. Each is C's `whole` struct, a `prefix` or its `tail`.
/// A field has C's name, unless a path follows it. One that starts with `_` stands for fields we skip.
macro_rules! c_structs {
    ($($extent:ident $name:ident = $c_name:literal { $($field:ident: $kind:ty $(= $path:literal)?),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $kind),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: the fields are integers, raw pointers, optional functions and their like.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// What must hold in C, as constant expressions.
        #[cfg(test)]
        pub fn struct_claims() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                if stringify!($extent) == "whole" {
                    claims.push(format!("sizeof(struct {}) == {}", $c_name, size_of::<$name>()));
                }
                let start = match stringify!($extent) {
                    "tail" => format!("sizeof(struct {}) - {}", $c_name, size_of::<$name>()),
                    _ => "0".to_owned(),
                };
                $(if let [.., path] = [stringify!($field) $(, $path)?] && !path.starts_with('_') {
                    let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$kind>());
                    claims.push(format!("offsetof(struct {}, {path}) == {start} + {offset}", $c_name));
                    claims.push(format!("sizeof(((struct {} *)0)->{path}) == {size}", $c_name));
                })*
            )*
            claims
        }
    };
}

/// Declares constants, under C's names less a common prefix.
macro_rules! c_constants {
    ($prefix:literal $($kind:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $kind = $value;)*)*

        /// What must hold in C, as constant expressions.
        #[cfg(test)]
        pub fn constant_claims() -> Vec<String> {
            vec![$($(format!("{}{} == {}", $prefix, stringify!($name), $name)),*),*]
        }
    };
}

/// Declares a table of a library's functions.
macro_rules! c_functions {
    ($table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        pub struct $table { $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?),* }

        impl $table {
            pub fn load(library: &weftline_probe::Library) -> Result<Self, weftline_probe::Unavailable> {
                // SAFETY: each signature is that of the library's header.
                unsafe { Ok(Self { $($name: library.symbol(stringify!($name))?),* }) }
            }
        }
    };
}

pub(super) use {c_constants, c_functions, c_structs};
