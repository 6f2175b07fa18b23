# Sourced by .ci/run and tools/full-check, from the repository's root.

# Installs the requirements file $2 into the environment named $1, and sets `python_bin`.
# BLOOMERY_ENVS names a folder that outlives the checkout, so that large environments are kept.
python_env() {
    local venv=${BLOOMERY_ENVS:-$PWD/target}/$1-venv
    python_bin=$venv/bin
    if ! cat tools/requirements.txt "$2" | cmp -s - "$venv/installed"; then
        [ -d "$venv" ] || python3 -m venv "$venv"
        "$python_bin/pip" install --quiet -r "$2"
        cat tools/requirements.txt "$2" >"$venv/installed"
    fi
}

# Downloads SmolLM2 with bloomery itself, makes its relaid and broken variants with `python_bin`,
# and sets BLOOMERY_SMOLLM2.
smollm2() {
    local id=HuggingFaceTB/SmolLM2-135M-Instruct
    local cache=${HF_HUB_CACHE:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/hub}/models--${id/\//--}
    target/release/bloomery run "$id" --prompt "Monday, Tuesday, Wednesday," -n 4
    export BLOOMERY_SMOLLM2=$PWD/target/smollm2
    mkdir -p "$BLOOMERY_SMOLLM2"
    ln -sfn "$cache/snapshots/$(cat "$cache/refs/main")" "$BLOOMERY_SMOLLM2/source"
    PYTHONPATH=tools "$python_bin/python" -m real_model.variants "$BLOOMERY_SMOLLM2/source" "$BLOOMERY_SMOLLM2"
}

# Sets LLAMA_CPP to the folder of llama.cpp's programs, unless it is set. Its session files change
# from build to build, so the build is pinned.
llama_cpp() {
    [ -z "${LLAMA_CPP:-}" ] || return 0
    local prefix=${BLOOMERY_ENVS:-$PWD/target}/llama.cpp
    [ -d "$prefix" ] || micromamba create --quiet -y -p "$prefix" -c conda-forge 'llama.cpp=9222=cpu*'
    export LLAMA_CPP=$prefix/bin
}

# Installs the Debian packages after $1, unless the program $1 is on the path.
debian_package() {
    command -v "$1" >/dev/null && return 0
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    [ "$(id -u)" -eq 0 ] || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install --no-install-recommends "${@:2}" >/dev/null
}
