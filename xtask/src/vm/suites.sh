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

# Runs `weftline selftest` as two processes, each behind the given command.
selftest_pair() {
    local line
    exec 3< <("$@" weftline selftest --listen 127.0.0.1:0)
    while read -r -u 3 line && [[ $line != listening* ]]; do echo "$line"; done
    "$@" weftline selftest --connect "${line##* }" | tee /tmp/selftest
    grep 'all checks passed' <&3
}

# The API on the link, with fork and the stale cache: within one port, then between processes on both rails.
suite_selftest() {
    weftline info | grep -A1 'rxe0:1 RoCE *active *2.5 Gb/sec' | grep '::ffff:192.0.2.1 (RoCE v2)'
    WEFTLINE_VERBS_DEVICES=rxe1 WEFTLINE_VERBS_CONNECT=rdmacm weftline selftest
    selftest_pair env
}

# The same with the locked-memory limit of old distributions. Root would be exempt from it.
suite_memlock() {
    selftest_pair prlimit --memlock=65536 setpriv --bounding-set -ipc_lock
    grep 'only 64 KiB can be locked.*ulimit -l' /tmp/selftest
}

suite_bench() {
    weftline bench --link verbs --size 8,64k --time 20ms --no-p99
}

# Last, since it renumbers the devices.
suite_removal() {
    rdma_removal-tests
}
