#!/bin/bash
# Runs Weftline's GPU tests and benchmarks on this machine's first GPU. The first two steps need only
# the GPU's driver, and the others a python3 with PyTorch.
#
# Usage: ./run [tests] [bench] [pytorch] [trace]    (all four by default)
# VENDOR=hip uses an AMD GPU. With WEFTLINE_GDRCOPY=yes the tests run with GDRCopy as well.
set -u
cd "$(dirname "$0")" || exit
vendor=${VENDOR:-cuda}
steps=(tests bench pytorch trace)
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
    ./weftline bench latency bandwidth list --memory "$vendor" --link shm,tcp --no-p99 || failed=1
}

step_pytorch() {
    export PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH}
    python3 exchange.py || failed=1
    echo "With memory from cuMemCreate:"
    PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python3 exchange.py || failed=1
}

step_trace() {
    local file report wanted
    file=$(mktemp) || exit
    ./weftline trace --gpu -o "$file" -- python3 -c \
        'import torch; torch.ones(1 << 20).cuda().neg().cpu()' || failed=1
    report=$(./weftline report --rows 100 "$file") || failed=1
    rm "$file"
    for wanted in "${vendor}LaunchKernel" "${vendor}Memcpy" neg_kernel; do
        grep -m1 -oE "$wanted\w*" <<<"$report" || { echo "the trace has no $wanted"; failed=1; }
    done
}

(($#)) || set -- "${steps[@]}"
for step; do
    declare -F "step_$step" >/dev/null || { echo "no step is named '$step'; the steps are: ${steps[*]}" >&2; exit 2; }
done
for step; do
    echo "== $step"
    "step_$step"
done
((failed == 0))
