//! Tests of the link. Those that start with [`any_fabric`] also run on real devices, in `cargo xtask vm-test`.

mod bench;
mod briefs;
mod crowds;
mod fabrics;
mod gpu;
mod keys;
mod sealed;
mod traffic;

use self::bench::any_fabric;
use super::verbs::double::{Adapter, Fabric, Kind};
use super::{Settings, VerbsConnect};
use crate::conformance::{CASES, Joined};
use crate::{Encryption, LinkId, Links, Options};

fn conforms(connect: VerbsConnect, encryption: Encryption) {
    let verbs = Some(Settings { connect, ..Settings::default() });
    let options = Options { verbs, encryption, interfaces: vec!["lo".into()], ..Options::default() };
    for (name, case) in CASES {
        println!("{name}");
        case(&mut Joined::new([0, 1].map(|_| Links::open(&options).unwrap()), LinkId::RDMA));
    }
}

#[test]
fn out_of_band_conforms() {
    let _fabric = any_fabric(Kind::Roce);
    conforms(VerbsConnect::Auto, Encryption::On);
}

#[test]
fn encrypted_path_conforms() {
    let _fabric = any_fabric(Kind::Roce);
    conforms(VerbsConnect::Auto, Encryption::Required);
}

#[test]
fn rdmacm_conforms() {
    let _fabric = any_fabric(Kind::Iwarp);
    conforms(VerbsConnect::Rdmacm, Encryption::On);
}

#[test]
fn xrc_conforms() {
    let _fabric = Fabric::new(vec![Adapter::of(Kind::InfiniBand)]);
    conforms(VerbsConnect::Xrc, Encryption::On);
}
