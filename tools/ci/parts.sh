# Sourced by .ci/run and tools/full-check, from the repository's root.
#
# The script defines a function `part_NAME` for each NAME in its array `parts`, and calls
# `run_parts LOGS "$@"`. With no names, every part runs. A failure does not stop the later parts.
# Each part's output is also kept in LOGS/NAME.log.

run_parts() {
    logs=$1
    shift
    local name start status rows=() failed=0 began=$SECONDS
    for name in "$@"; do
        if [[ " ${parts[*]} " != *" $name "* ]]; then
            printf 'error: there is no part `%s`\n\nhint: the parts are %s\n' "$name" "${parts[*]}" >&2
            return 2
        fi
    done
    if (($# == 0)); then
        rm -rf "$logs"
        set -- "${parts[@]}"
    fi
    mkdir -p "$logs"
    # The count of tests reads cargo's lines from the logs.
    export CARGO_TERM_COLOR=never CARGO_TERM_QUIET=false

    for name in "$@"; do
        echo "== $name"
        start=$SECONDS
        # Not `part || ...`, under which bash would carry on past a failed command in the part.
        set +e
        (set -euo pipefail; "part_$name") 2>&1 | tee "$logs/$name.log"
        status=${PIPESTATUS[0]}
        set -e
        if ((status == 0)); then status=ok; else status=FAILED failed=1; fi
        rows+=("$(printf '%-14s %-6s %5d s' "$name" "$status" $((SECONDS - start)))")
        echo "== ${rows[-1]}"
    done
    printf '%s\n' "" "${rows[@]}"
    printf '%-21s %5d s\n' total $((SECONDS - began))
    return $failed
}

# Prints the tests that tools/ci/special-tests.txt lists with exactly the needs $1.
tests_needing() {
    awk -v needs="$1" '$1 == needs { print $3 }' tools/ci/special-tests.txt
}

# Fails unless the logs show a run of each test whose needs are among the arguments.
count_tests() {
    cargo test --release --locked -- --list 2>&1 |
        PYTHONPATH=tools python3 -B -m ci.count_tests tools/ci/special-tests.txt "$logs" --has "$@"
}
