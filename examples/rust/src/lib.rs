//! The manual's Rust programs, as documentation tests.

macro_rules! pages {
    ($($name:ident $path:literal)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme "README.md"
    rust "docs/rust.md"
    services "docs/services.md"
    transfers "docs/transfers.md"
    collectives "docs/collectives.md"
}
