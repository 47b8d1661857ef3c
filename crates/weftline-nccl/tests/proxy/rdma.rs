//! The plug-in on the `verbs` link. Only `cargo xtask vm-test nccl` runs these, in its guest.

use std::process::Command;

use weftline_testkit::this_test;

use crate::job::{Job, unless_rank};
use crate::plugin::LATEST;

fn start(links: &str, devices: &[u8]) -> Job {
    let driver = std::env::var("DRIVER").expect("this test is for the guest");
    let devices = &Vec::from_iter(devices.iter().map(|number| format!("{driver}{number}"))).join(",");
    let mut job = Job::start([(); 2].map(|()| {
        let mut command = this_test();
        command.arg("--ignored").env("WEFTLINE_LINKS", links).env("WEFTLINE_VERBS_DEVICES", devices);
        (command, LATEST)
    }));
    job.advance();
    job
}

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

#[test]
#[ignore = "needs the RDMA guest"]
fn two_rails_carry_everything() {
    unless_rank(|| assert_eq!(start("verbs", &[0, 1]).finish().links(), "verbs"));
}

#[test]
#[ignore = "needs the RDMA guest"]
fn traffic_moves_to_tcp_when_its_device_is_removed() {
    unless_rank(|| {
        shell(
            "rdma link show ${DRIVER}0/1 | grep -q 'netdev net0'
             ip link add net2 type dummy
             ip address add 203.0.113.1/24 dev net2
             ip link set net2 up
             rdma link add ${DRIVER}2 type $DRIVER netdev net2",
        );
        let mut job = start("verbs,tcp", &[2]);
        shell("rdma link delete ${DRIVER}2");
        job.advance();
        let folder = job.finish();
        shell("ip link delete net2");
        assert_eq!(folder.links(), "tcp,verbs");
        assert!(folder.log().contains("a path failed, and traffic has moved to tcp"));
    });
}
