# shellcheck shell=bash
# Starts each job: two devices of the kind DRIVER, each of which reaches only itself, and so two separate rails.
set -euo pipefail
export HOME=/tmp PATH=/usr/sbin:/usr/bin:/sbin:/bin RUST_BACKTRACE=0 TERM=dumb
ulimit -l unlimited
ip link set lo up
rail=0
for address in 192.0.2.1/24 198.51.100.1/24; do
    ip link add "net$rail" type dummy
    ip address add "$address" dev "net$rail"
    ip link set "net$rail" up
    rdma link add "$DRIVER$rail" type "$DRIVER" netdev "net$rail"
    rail=$((rail + 1))
done
cd "$1"
