# shellcheck shell=bash
# What `cargo xtask vm-test` runs in the guest. The programs that it built are on the PATH.

# The conformance suite, out of band and by rdmacm, and the counts of work.
suite_link() {
    WEFTLINE_TEST_RDMA=1 weftline_link-tests --test-threads 1 verbs::tests --skip fabrics --skip xrc --skip tests::gpu
}

# The registration cache on this older kernel.
suite_cache() {
    weftline_mem-tests --quiet registration
}
