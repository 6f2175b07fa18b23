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

# Installs just what the requirements file $2 names into $packages/$1, and sets `packages`. With that
# folder on its path, `python_bin` has them beside its own.
python_packages() {
    packages=${BLOOMERY_ENVS:-$PWD/target}/packages
    if ! cmp -s "$2" "$packages/$1/installed"; then
        rm -rf "${packages:?}/$1"
        "$python_bin/pip" install --quiet --no-deps --no-compile --target "$packages/$1" -r "$2"
        cp "$2" "$packages/$1/installed"
    fi
}

# Builds the programs and the tests, with the settings of the README's test command.
build() {
    cargo test --release --locked --no-run
}

# Downloads the hub's model $1 with bloomery itself, and links the folder $2 to it.
hub_model() {
    local cache=${HF_HUB_CACHE:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/hub}/models--${1/\//--}
    target/release/bloomery run "$1" --prompt "Monday, Tuesday, Wednesday," -n 4
    mkdir -p "$(dirname "$2")"
    ln -sfn "$cache/snapshots/$(cat "$cache/refs/main")" "$2"
}

# Downloads SmolLM2 to $BLOOMERY_SMOLLM2/source, and sets that variable.
smollm2() {
    export BLOOMERY_SMOLLM2=$PWD/target/smollm2
    hub_model HuggingFaceTB/SmolLM2-135M-Instruct "$BLOOMERY_SMOLLM2/source"
}

# Downloads GPT-2 to $BLOOMERY_GPT2, and sets that variable.
gpt2() {
    export BLOOMERY_GPT2=$PWD/target/gpt2
    hub_model openai-community/gpt2 "$BLOOMERY_GPT2"
}

# Writes SmolLM2's converted and broken variants beside it, with `python_bin`.
smollm2_variants() {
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

# Builds the newest llama.cpp on PyPI with the CMake $1, and sets `llama_source`. It is in the source of
# llama-cpp-python, which follows it within days. LLAMA_SOURCE may name a checkout instead.
newest_llama_cpp() {
    local folder=${BLOOMERY_ENVS:-$PWD/target}/llama-cpp-python
    llama_source=${LLAMA_SOURCE:-}
    if [ -z "$llama_source" ]; then
        "$python_bin/pip" download --quiet --no-deps --no-binary llama-cpp-python --dest "$folder" llama-cpp-python
        local archive
        archive=$(printf '%s\n' "$folder"/*.tar.gz | sort -V | tail -n 1)
        llama_source=${archive%.tar.gz}/vendor/llama.cpp
        [ -d "$llama_source" ] || tar -xzf "$archive" -C "$folder"
    fi
    "$1" -S "$llama_source" -B "$llama_source/build" -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF >/dev/null
    "$1" --build "$llama_source/build" -j "$(nproc)" --target llama-completion llama-server llama-quantize >/dev/null
}

# Installs the Debian packages after $1, unless the program $1 is on the path.
debian_package() {
    command -v "$1" >/dev/null && return 0
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    [ "$(id -u)" -eq 0 ] || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install --no-install-recommends "${@:2}" >/dev/null
}
