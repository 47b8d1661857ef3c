//! Has the C compiler check our declarations against rdma-core's headers.

use std::io::Write;
use std::process::{Command, Stdio};

use super::{cm_sys, sys};

const HEADERS: [&str; 4] = ["stddef.h", "infiniband/verbs.h", "infiniband/ib.h", "rdma/rdma_cma.h"];

/// What the compiler has against `claims`.
fn objections(claims: &[String]) -> Option<String> {
    let includes = HEADERS.map(|header| format!("#include <{header}>\n")).concat();
    let assertions: String =
        claims.iter().map(|claim| format!("_Static_assert({claim}, {claim:?});\n")).collect();
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut compiler = compiler.spawn().expect("this test needs a C compiler");
    let (mut input, source) = (compiler.stdin.take().unwrap(), includes + &assertions);
    std::thread::spawn(move || input.write_all(source.as_bytes()));
    let output = compiler.wait_with_output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
fn declarations_match_the_headers() {
    let overlaps = [
        "offsetof(struct ibv_send_wr, wr.rdma.remote_addr) == offsetof(struct ibv_send_wr, wr.atomic.remote_addr)",
        "offsetof(struct ibv_send_wr, wr.rdma.rkey) == offsetof(struct ibv_send_wr, wr.atomic.compare_add)",
    ];
    let claims = [
        sys::struct_claims(),
        sys::constant_claims(),
        cm_sys::struct_claims(),
        cm_sys::constant_claims(),
        overlaps.map(String::from).to_vec(),
        vec![format!("sizeof(struct ibv_port_attr) <= {}", size_of::<sys::PortAttr>())],
    ];
    if let Some(objections) = objections(&claims.concat()) {
        panic!("{objections}");
    }
    assert!(objections(&["sizeof(struct ibv_sge) == 17".into()]).is_some());
}
