#!/usr/bin/env bash
# Runs the bundle's parts on this machine's GPU: those named, or else all of them.
#
# Usage: run [PART...]
#
# It needs NVIDIA's driver and the CUDA toolkit, and for `python` and `nccl` PyTorch, pytest, CuPy and JAX. A missing GPU or tool is a failure.
set -uo pipefail
cd "$(dirname "$0")" || exit

# Each is a function `part_NAME` below.
PARTS=(tests sanitizers conflicts bench floor collectives c python nccl)

# The seconds after which a program counts as hung.
LIMIT=${LIMIT:-600}

PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
work=$(mktemp -d) || exit
trap 'rm -rf "$work"' EXIT
export RANKWISE_KERNEL_CACHE=${RANKWISE_KERNEL_CACHE:-$work/kernels}

# Runs a command that runs tests. It fails unless some ran and all passed.
passes() {
    local log
    log=$(mktemp -p "$work")
    if timeout "$LIMIT" "$@" >"$log" 2>&1 && grep -q '^test result: ok. [1-9]' "$log"; then
        echo "${*:1:4}: $(grep -E '^test result|SUMMARY' "$log" | tr '\n' ' ')"
    else
        echo "FAILED: $*"
        grep -v '\.\.\. ok$' "$log" | cut -c1-400 | head -n 120
        return 1
    fi
}

part_tests() {
    local program failed=0
    for program in tests/*; do
        # Processes take turns on the GPU, and some tests' kernels spin through theirs.
        passes "$program" --ignored gpu --skip gpu::graphs --skip gpu::messages --test-threads=6 || failed=1
    done
    # Threads whose calls don't wait for one another need a hardware queue for each stream. An H100
    # has too few for the contexts of six such tests.
    CUDA_DEVICE_MAX_CONNECTIONS=32 passes tests/collectives --ignored gpu::graphs gpu::messages \
        --test-threads=2 || failed=1
    return $failed
}

part_sanitizers() {
    local tool job jobs=() failed=0
    for tool in memcheck racecheck synccheck; do
        # Elements of each size and partials of each width. racecheck is far slower than the rest.
        local kernels=(ragged_tiles any_alignments)
        [[ $tool == racecheck ]] || kernels+=(cpu::u8 cpu::bf16 cpu::f32 cpu::i64 of_every_width)
        local sanitizer=(compute-sanitizer --tool="$tool" --error-exitcode=1)
        passes "${sanitizer[@]}" tests/primitives --ignored gpu_primitives --test-threads=1 &
        jobs+=($!)
        passes "${sanitizer[@]}" tests/kernels --ignored "${kernels[@]}" --test-threads=1 &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do
        wait "$job" || failed=1
    done
    # The plan kernels, whose ranks are threads of a process that the test starts.
    for tool in memcheck racecheck synccheck; do
        passes compute-sanitizer --tool="$tool" --error-exitcode=1 --target-processes=all \
            tests/collectives --ignored --test-threads=1 in_each_protocol_for_the_sanitizers || failed=1
    done
    return $failed
}

# Prints "KERNEL WAVEFRONTS IDEAL" for each launch that matches $1 in the command that follows:
# the passes that its shared-memory accesses took, and would take without bank conflicts.
wavefronts() {
    local metric=memory_l1_wavefronts_shared
    timeout "$LIMIT" ncu --clock-control=none --csv --page=raw --print-units=base \
        --kernel-name="regex:$1" --launch-count=3 --metrics="$metric,${metric}_ideal" "${@:2}" |
        awk -F'","' -v metric=$metric '
            { sub(/"$/, "") }
            /^"ID"/ { for (i = 1; i <= NF; i++) column[$i] = i }
            /^"[0-9]/ {
                taken = $column[metric]; ideal = $column[metric "_ideal"]
                gsub(/,/, "", taken); gsub(/,/, "", ideal)
                print $column["Kernel Name"], taken + 0, ideal + 0
            }'
}

# The kernels must be within a thousandth of the ideal. The two mistaken layouts must not be, or
# the measurement means nothing.
part_conflicts() {
    {
        wavefronts '^stage_' tests/primitives --ignored no_bank_conflicts &&
            wavefronts '^scan_' tests/kernels --ignored close_to_those &&
            wavefronts '^reduce' tests/kernels --ignored close_to_those
    } | awk '
        { print $1 ": " $2 " wavefronts of shared memory, ideally " $3 }
        $3 == 0 || ($2 > 1.001 * $3) != ($1 ~ /padded/) { wrong = 1 }
        END { exit wrong || NR != 5 }'
}

part_bench() {
    nvidia-smi --query-gpu=name,driver_version --format=csv,noheader &&
        nvcc -O3 -arch=native -shared -Xcompiler -fPIC cub_peer.cu -o "$work/cub_peer.so" &&
        timeout "$LIMIT" bin/cub "$work/cub_peer.so"
}

part_floor() {
    local -x CUDA_DEVICE_MAX_CONNECTIONS=32
    nvcc -O3 -arch=native -shared -Xcompiler -fPIC gpu_floor.cu -o "$work/gpu_floor.so" &&
        timeout "$LIMIT" bin/gpu_floor "$work/gpu_floor.so" && timeout "$LIMIT" bin/fused_norm
}

# Checks every collective on device memory in several layouts, and times the all-reduce and messages.
part_collectives() {
    local collective layout job jobs failed=0
    local -x RANKWISE_TIMEOUT=30
    for collective in all_reduce reduce broadcast all_gather reduce_scatter all_to_all gather \
        scatter scan exclusive_scan barrier send_recv; do
        jobs=()
        for layout in --ranks={2,3,4} --hosts=2,2; do
            timeout "$LIMIT" bin/rankwise bench "$collective" "$layout" --buffers cuda \
                -b 12 -e 32M -f 39 -n 2 -w 1 >/dev/null &
            jobs+=($!)
        done
        for job in "${jobs[@]}"; do
            wait "$job" || { echo "FAILED: $collective"; failed=1; }
        done
    done
    timeout "$LIMIT" bin/rankwise bench all_reduce --buffers cuda -b 1k -e 256M -f 8 &&
        timeout "$LIMIT" bin/rankwise bench send_recv --buffers cuda -b 1k -e 64M -f 256 && return $failed
}

# The wheel has the C library and its header.
part_c() {
    local native=$work/wheel/rankwise/torch/native
    python3 -m zipfile -e python/*.whl "$work/wheel" &&
        nvcc -Werror=all-warnings -I"$native" c/device.cu -o "$work/device" \
            -Xlinker "$native/librankwise.so.0" -Xlinker -rpath="$native" &&
        timeout "$LIMIT" bin/rankwise run -n 2 -- "$work/device" &&
        RANKWISE_GPU_PLAN_KERNEL=on timeout "$LIMIT" bin/rankwise run -n 2 -- "$work/device"
}

# The tests look for the wheel's command beside the interpreter, so the wheel gets an environment of
# its own, which sees the machine's packages too.
part_python() {
    local python=$work/python/bin/python
    python3 -m venv --without-pip "$work/python" &&
        python3 -c 'import sys; print(*sys.path, sep="\n")' \
            >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/machine.pth" &&
        "$python" -m pip install --quiet --no-deps --ignore-installed python/*.whl &&
        timeout "$LIMIT" "$python" -m pytest -q --tb=short -m gpu python/tests
}

part_nccl() {
    nccl/run
}

(($#)) || set -- "${PARTS[@]}"
for part; do
    if [[ " ${PARTS[*]} " != *" $part "* ]]; then
        echo "there is no part \`$part\`; choose from: ${PARTS[*]}" >&2
        exit 2
    fi
done
failures=()
for part; do
    echo "== $part"
    SECONDS=0
    "part_$part" || failures+=("$part")
    echo "== $part took $SECONDS s"
done
if ((${#failures[@]})); then
    echo "FAILED: ${failures[*]}"
    exit 1
fi
echo "passed: $*"
