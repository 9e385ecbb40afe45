#!/usr/bin/env bash
# Runs Python on an emulated system, with the light installation's packages and this checkout.
#
#   tests/platforms/emulate.sh aarch64|windows PYTHON_ARGUMENTS...
#
# Python comes from conda-forge, and stays in build/emulators with the packages. Give paths relative to the checkout.
set -euo pipefail
cd "$(dirname "$0")/../.."
system=${1:-}
python_version=$(cat .python-version)
prefix=$PWD/build/emulators/$system-$python_version

require_program() {
    command -v "$1" >/dev/null || { echo "$1 was not found; $2" >&2; exit 1; }
}

# Arguments: conda's platform, then the wheels' platform tags.
install_environment() {
    cmp -s requirements-light.txt "$prefix/requirements.txt" && return
    require_program micromamba "see https://mamba.readthedocs.io"
    rm -rf "$prefix"
    micromamba create --quiet --yes --no-pyc --prefix "$prefix/python" --override-channels --channel conda-forge \
        --platform "$1" "python=$python_version"
    shift
    "${PYTHON:-python$python_version}" -m pip install --quiet --no-deps --no-compile --only-binary :all: \
        --target "$prefix/site" --python-version "$python_version" "${@/#/--platform=}" -r requirements-light.txt
    cp requirements-light.txt "$prefix/requirements.txt"
}

# Compiling to bytecode is slow under emulation, so its results are kept.
unset PYTHONDONTWRITEBYTECODE PYTHONPATH
export XDG_CACHE_HOME=$prefix/cache
case $system in
aarch64)
    require_program qemu-aarch64 "run: apt install qemu-user libc6-arm64-cross libstdc++6-arm64-cross"
    install_environment linux-aarch64 manylinux_2_28_aarch64 manylinux_2_27_aarch64 manylinux2014_aarch64
    # The Cortex-A76 is the Raspberry Pi 5's core.
    PYTHONPATH=$prefix/site:$PWD exec qemu-aarch64 -cpu cortex-a76 -L /usr/aarch64-linux-gnu \
        "$prefix/python/bin/python$python_version" "${@:2}"
    ;;
windows)
    require_program wine "run: apt install wine wine64"
    install_environment win-64 win_amd64
    rm -f "$prefix/python/DLLs/_wmi.pyd"  # optional for `platform`; it calls a function that Wine 8 lacks
    # Disable the installers of .NET and Gecko and the crash dialog, and use the C runtime that comes with Python.
    export WINEPREFIX=$prefix/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe=;ucrtbase=n,b'
    trap 'wineserver --kill || true' EXIT  # only this prefix's server
    [ -d "$WINEPREFIX" ] || wine winecfg -v win10 >/dev/null 2>&1
    # Python cannot start if Wine's standard streams are files, so they are pipes.
    : | PYTHONPATH="Z:$prefix/site;Z:$PWD" wine "$prefix/python/python.exe" "${@:2}" 2>&1 | cat
    ;;
*)
    echo "usage: $0 aarch64|windows PYTHON_ARGUMENTS..." >&2
    exit 2
    ;;
esac
