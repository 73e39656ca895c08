#!/bin/sh
# Installs what vLLM needs on an NVIDIA GPU into the environment given as the first argument, which has kvbaton.
# With --if-gpu after it, it does so only on a machine with a GPU that torch can use, and once for each set of pins.
# System packages are installed if that takes no sudo, or if SUDO=sudo allows it.
set -eu
env=$1
only_if_gpu=${2:-}
python=$env/bin/python
checkout=$(cd "$(dirname "$0")/.." && pwd)
stamp=$env/installed-vllm
pins=$(cat "$checkout/pyproject.toml" "$checkout/constraints.txt" | cksum)

has() { command -v "$1" >/dev/null 2>&1; }

has_gpu() {
    case ${CUDA_VISIBLE_DEVICES-all} in "" | -1) return 1 ;; esac
    has nvidia-smi && nvidia-smi -L 2>/dev/null | grep -q '^GPU '
}

torch_has_gpu() { "$python" -c 'import torch; raise SystemExit(not torch.cuda.is_available())' 2>/dev/null; }

has_build_tools() {
    headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include", "posix_prefix"))')
    { has "${CC:-gcc}" || has "${CC:-clang}"; } && [ -f "$headers/Python.h" ]
}

# It never fails, since `kvbaton serve` refuses to start vLLM without them, and the built-in engine needs neither.
install_build_tools() {
    need="vLLM needs a C compiler and Python's headers for Triton"
    version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
    if has apt-get; then
        install="apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq gcc python$version-dev"
        by_hand="apt-get install gcc python$version-dev"
    elif has dnf; then
        install="dnf install -y gcc python$version-devel"
        by_hand="dnf install gcc python$version-devel"
    else
        echo "$need, and there is no package manager here that this script knows."
        return
    fi
    if [ "$(id -u)" -eq 0 ]; then
        sh -c "$install" && return
    elif [ -n "${SUDO:-}" ]; then
        $SUDO sh -c "$install" && return
    fi
    echo "$need. To get them, run: sudo $by_hand"
}

install_packages() {
    echo "Installing vLLM and NIXL, which takes some minutes"
    "$env/bin/pip" install --disable-pip-version-check --constraint "$checkout/constraints.txt" \
        --editable "${checkout}[vllm,nixl]"
    # They do not come from the package index, so a host may be unable to reach them. vLLM runs without.
    VLLM_NO_USAGE_STATS=1 "$env/bin/vllm" download-kernels ||
        echo "vLLM lacks FlashInfer's kernels, and may be slower. To try again, run: $env/bin/vllm download-kernels"
    echo "$pins" >"$stamp"
}

if [ -z "$only_if_gpu" ]; then
    has_build_tools || install_build_tools
    install_packages
elif has_gpu; then
    installed=$(cat "$stamp" 2>/dev/null || true)
    # `kvbaton serve` says what is wrong with the GPU, and need not wait for gigabytes that cannot mend it.
    [ "$installed" = "$pins" ] || torch_has_gpu || exit 0
    has_build_tools || install_build_tools
    [ "$installed" = "$pins" ] || install_packages
fi
