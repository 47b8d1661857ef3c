# shellcheck shell=bash
# What `cargo xtask vm-test` runs in the guest. The programs that it built are on the PATH.

TWO_RANKS=(mpiexec.openmpi -n 2 --allow-run-as-root --oversubscribe --bind-to none)

# The conformance suite, out of band and by rdmacm, and the counts of work.
suite_link() {
    WEFTLINE_TEST_RDMA=1 weftline_link-tests --test-threads 1 rdma::tests --skip fabrics --skip crowds --skip xrc --skip tests::gpu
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
    "$@" weftline selftest --connect "${line##* }" | tee /tmp/selftest || { cat <&3 && false; }
    grep 'all checks passed' <&3
}

# The API on the link, with fork and the stale cache: within one port, then between processes on both rails.
suite_selftest() {
    if [[ $DRIVER == rxe ]]; then
        weftline info | grep -A1 'rxe0:1 RoCE *active *2.5 Gb/sec' | grep '::ffff:192.0.2.1 (RoCE v2)'
    else
        weftline info | grep 'siw0:1 iWARP *active'
    fi
    WEFTLINE_VERBS_DEVICES=${DRIVER}1 WEFTLINE_VERBS_CONNECT=rdmacm weftline selftest
    selftest_pair env
    selftest_pair env WEFTLINE_ENCRYPTION=required
    grep -E 'protection: (aes|chacha)' /tmp/selftest
}

# Two ranks stand for two hosts. Software devices are far below their ports' rates, so every pair must be named as slow.
suite_cluster() {
    local rank=(env WORLD_SIZE=2 WEFTLINE_RENDEZVOUS=/tmp/ranks weftline selftest --link verbs --report /tmp/report)
    RANK=1 "${rank[@]}" 2>/dev/null &
    RANK=0 "${rank[@]}" | tee /tmp/selftest || true
    wait $! || true
    [[ $(grep -c '"failure": null' /tmp/report) == 2 ]]
    grep "^localhost rank 0 ${DRIVER}1:1 to localhost rank 1 ${DRIVER}1:1 on verbs is slow" /tmp/selftest
}

# Runs its arguments as the connecting side of a check of shm, without the right to debug, and keeps its calls.
shm_pair() {
    local line limited=(setpriv --bounding-set -sys_ptrace)
    exec 3< <(exec "${limited[@]}" weftline selftest --link shm --listen 127.0.0.1:0 2>&1)
    read -r -u 3 line
    "${limited[@]}" "$@" weftline selftest --link shm --connect "${line##* }" >/tmp/selftest 2>&1
    cat <&3 >>/tmp/selftest
}

# What only root can set up on one host: Yama between siblings, and a peer of another user.
suite_host() (
    export WEFTLINE_CROSS_COPY=always WEFTLINE_LOG=info WEFTLINE_KEY_FILE=/tmp/key
    head -c 32 /dev/urandom >/tmp/key
    chmod 600 /tmp/key
    local traced=(strace -DfAy --seccomp-bpf --trace=mmap --output)
    echo 1 >/proc/sys/kernel/yama/ptrace_scope
    shm_pair env
    echo 0 >/proc/sys/kernel/yama/ptrace_scope
    if grep "cannot read the peer's memory" /tmp/selftest; then false; fi
    shm_pair "${traced[@]}" /tmp/own
    install -m 600 -o nobody /tmp/key /tmp/other-key
    shm_pair env WEFTLINE_KEY_FILE=/tmp/other-key setpriv --reuid nobody "${traced[@]}" /tmp/other
    # Each side allocates one region.
    [[ $(grep -c weftline-region /tmp/own) == 2 && $(grep -c weftline-region /tmp/other) == 1 ]]
)

# The ofi link on libfabric's verbs provider.
suite_ofi() {
    # Its queues are sized for this many peers, and Soft-RoCE's are short.
    local -x FI_UNIVERSE_SIZE=8
    # Without this, libfabric 1.17 posts a receive on a connection that it has just closed.
    local -x FI_OFI_RXM_USE_SRX=1
    weftline_link-tests --ignored ofi::tests::verbs
    local -x WEFTLINE_LIBFABRIC_PROVIDER='verbs;ofi_rxm'
    # With libfabric's cache, which copies, and without, which reads.
    weftline selftest --link ofi
    FI_MR_CACHE_MAX_COUNT=0 weftline selftest --link ofi
}

# The same with the locked-memory limit of old distributions. Root would be exempt from it.
suite_memlock() {
    selftest_pair prlimit --memlock=65536 setpriv --bounding-set -ipc_lock
    grep 'only 64 KiB can be locked.*ulimit -l' /tmp/selftest
}

suite_bench() {
    weftline bench --link verbs --size 8,64k --time 20ms --no-p99
}

# Soft-RoCE's doorbell is a `write`. The test sends 640 small messages, and long runs of their doorbells must
# have no other system call between them. The test itself looks at its sockets, and its heap may grow.
suite_calls() {
    WEFTLINE_TEST_RDMA=1 strace --follow-forks --seccomp-bpf --trace='!/^epoll_p?wait' --output=/tmp/calls \
        weftline_link-tests --quiet small_message_is_one_request
    awk '{ run = $2 ~ /^write\(/ ? run + 1 : 0; if (run > longest) longest = run }
        END { print longest, "doorbells with no other system call"; exit longest < 200 }' /tmp/calls
}

# Runs a program that prints `passed N` under `weftline run`. Verbs must have carried at least N bytes, and no other link any.
on_verbs() {
    WEFTLINE_LINKS=verbs weftline run --stats "$@" 2>&1 |
        awk '{ print } /^passed / { sent = $2 } /^weftline: verbs carried / { carried = $4 }
            /^weftline: (shm|tcp|udp) carried / { strayed = 1 }
            END { exit !(sent > 0 && carried >= sent && !strayed) }'
}

suite_provider() {
    on_verbs provider_test 1 host
}

suite_mpi() {
    local way
    for way in ucx libfabric; do
        on_verbs --via $way "${TWO_RANKS[@]}" mpi_test-openmpi4
    done
}

# The NCCL plug-in under its harness: on both rails, and through the removal of a device that it adds.
suite_nccl() {
    proxy-tests --ignored --test-threads 1 rdma::
}

# Runs a peer's benchmark as server and client, and prints the client's output.
peer() {
    local port=$1
    shift
    "$@" >/dev/null &
    until ss -Hltn "sport = $port" | grep -q .; do sleep 0.05; done
    "$@" 192.0.2.1
    wait $!
}

ours() {
    WEFTLINE_VERBS_DEVICES=rxe0 weftline bench --link verbs --time 300ms --no-p99 --json "$@" |
        grep -oP '"value": *\K[\d.]+'
}

# One round of latency (µs) and bandwidth (MB/s), as lines of a name and a figure.
round() {
    local perftest=(--ib-dev rxe0 --gid-index 1 --CPU-freq)
    peer 18515 ib_send_lat "${perftest[@]}" --size 8 --iters 3000 | awk '$1 == 8 { print "send", $6 }'
    FI_PROVIDER=verbs peer 47592 fi_pingpong -p verbs -e msg -d rxe0 -S 8 -I 3000 | awk '$1 == 8 { print "ping", $7 }'
    ours latency --size 8 | awk '{ print "latency", $1 / 1000 }'
    echo "put $(ours put --size 1m)"
    peer 18515 ib_write_bw "${perftest[@]}" --size 1048576 --iters 64 --noPeak | awk '$1 == 1048576 { print "write", $4 * 1.048576 }'
    echo "bandwidth $(ours bandwidth --size 1m)"
}

# The medians of five rounds, each beside its peers.
suite_figures() {
    for _ in 1 2 3 4 5; do round; done | sort -k 2g | awk '++seen[$1] == 3 { m[$1] = $2 } END {
        printf "latency, 8 B: %.1f us; ib_send_lat %.1f (%.2fx); fi_pingpong %.1f (%.2fx)\n",
            m["latency"], m["send"], m["latency"] / m["send"], m["ping"], m["latency"] / m["ping"]
        printf "1 MiB: ib_write_bw %.1f MB/s; puts %.1f (%.2fx); messages %.1f (%.2fx)\n",
            m["write"], m["put"], m["put"] / m["write"], m["bandwidth"], m["bandwidth"] / m["write"] }'
}

# UCX's instructions for a short message, with the loop and without the driver or the C library.
suite_ucx() {
    UCX_IB_GID_INDEX=1 UCX_NET_DEVICES=rxe0:1 UCX_TLS=rc_verbs,ud_verbs valgrind -q --tool=callgrind \
        --instr-atstart=no --compress-strings=no --callgrind-out-file=/tmp/counts ucx_loop
    awk '/^ob=/ { is_own = /libuc[pst]|ucx_loop/ } /^calls=/ { getline; next } is_own && /^[0-9+*-]/ { count += $2 }
        END { printf "UCX takes %.0f instructions a message\n", count / 1024 }' /tmp/counts
}

# Runs a program that checks its own bytes, and removes the device that leads while it does.
pulled() {
    local device='' earlier='' log
    log=$(mktemp)
    WEFTLINE_LINKS=verbs WEFTLINE_LOG=info "$@" >"$log" 2>&1 &
    # The first path to come up leads only until a better one has.
    until [[ $device && $device == "$earlier" ]]; do
        kill -0 $! || { cat "$log" && false; }
        if [[ $device ]]; then sleep 1; else sleep 0.2; fi
        earlier=$device
        device=$(sed -nE 's/.* verbs ([a-z]+[01]):1 .* leads$/\1/p' "$log" | tail -n 1)
    done
    rdma link delete "$device"
    { wait $! && grep -m 1 'traffic has moved' "$log"; } || { cat "$log" && false; }
    rdma link add "$device" type "$DRIVER" netdev "net${device: -1}"
}

# Last, since it renumbers the devices.
suite_removal() {
    local test
    # librdmacm never lets go of a host's last device.
    ip link add spare type dummy
    rdma link add unused type "$DRIVER" netdev spare
    rdma_removal-tests
    rdma link delete unused
    for test in stream-bandwidth rpc; do
        pulled weftline bench "$test" --link verbs --size 64k --time 3s --no-p99
    done
    pulled "${TWO_RANKS[@]}" weftline bench all-reduce --size 64k --time 3s
    pulled weftline run --via ucx "${TWO_RANKS[@]}" mpi_test-openmpi4
}
