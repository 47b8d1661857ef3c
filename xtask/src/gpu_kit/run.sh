#!/bin/bash
# Runs Weftline's GPU tests and benchmarks on this machine's first GPU. It needs only the GPU's
# driver, and for the last step a python3 with PyTorch.
#
# Usage: ./run [tests] [bench] [gloo]    (all three by default)
# VENDOR=hip uses an AMD GPU. With WEFTLINE_GDRCOPY=yes the tests run with GDRCopy as well.
set -u
cd "$(dirname "$0")" || exit
vendor=${VENDOR:-cuda}
failed=0

step_tests() {
    local platforms=$vendor
    [ "${WEFTLINE_GDRCOPY:-}" = yes ] && platforms+=,gdrcopy
    for suite in ./*-tests; do
        WEFTLINE_TEST_GPU=$platforms "$suite" --quiet --test-threads 4 || failed=1
    done
}

step_bench() {
    ./weftline info | grep -iE 'cuda|hip|gdrcopy'
    ./weftline bench --memory "$vendor" --link shm,tcp --no-p99 || failed=1
}

step_gloo() {
    python3 gloo.py $((256 << 20)) cuda || failed=1
    ./weftline bench bandwidth --memory "$vendor" --link shm,tcp --size 256m --no-p99 || failed=1
}

[ $# -gt 0 ] || set -- tests bench gloo
for step; do
    declare -F "step_$step" >/dev/null || { echo "there is no step '$step': choose tests, bench or gloo" >&2; exit 2; }
    echo "== $step"
    "step_$step"
done
exit $failed
