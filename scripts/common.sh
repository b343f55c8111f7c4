# shellcheck shell=bash
# Shared by the scripts beside it: installs what is missing, and configures a build. Sourcing it moves to the
# root of the repository.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1

readonly CUDNN_FRONTEND_VERSION=1.35.1
readonly ARROW_VERSION=27.0.0

# Each entry is a Debian package, then the command or header that shows on any system that it is there.
readonly BUILD_PACKAGES=(
  g++:g++ cmake:cmake ninja-build:ninja ccache:ccache pkg-config:pkg-config ca-certificates:
  libdnnl-dev:oneapi/dnnl/dnnl.h libhwy-dev:hwy/highway.h
  libyaml-cpp-dev:yaml-cpp/yaml.h nlohmann-json3-dev:nlohmann/json.hpp libsimdjson-dev:simdjson.h
  libcli11-dev:CLI/CLI.hpp libfmt-dev:fmt/core.h libpcre2-dev:pcre2.h libutf8proc-dev:utf8proc.h
  libxxhash-dev:xxhash.h libcurl4-openssl-dev:curl/curl.h libssl-dev:openssl/evp.h
  libopenmpi-dev:mpicxx openmpi-bin:mpirun iproute2: libboost-context-dev:boost/context/fiber.hpp
  libhwloc-dev:hwloc.h liburing-dev:liburing.h libaio-dev:libaio.h
  libprotobuf-dev:google/protobuf/message_lite.h protobuf-compiler:protoc libhdf5-dev:h5cc
  zlib1g-dev:zlib.h libzstd-dev:zstd.h
  libgtest-dev:gtest/gtest.h librapidcheck-dev:rapidcheck.h
)

has_command() {
  command -v "$1" >/dev/null
}

has_package() {
  local package=${1%%:*} sign=${1#*:}
  if has_command apt-get; then
    dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed
  elif [[ $sign == *.h || $sign == *.hpp ]]; then
    printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$sign" | "${CXX:-g++}" -E -x c++ - >/dev/null 2>&1
  else
    [[ -z $sign ]] || has_command "$sign"
  fi
}

# install_packages ENTRY... installs those that are missing. Where it cannot, it lists them and fails.
install_packages() {
  local entry missing=() as_root=(env DEBIAN_FRONTEND=noninteractive)
  for entry in "$@"; do
    has_package "$entry" || missing+=("${entry%%:*}")
  done
  ((${#missing[@]} > 0)) || return 0
  if ! has_command apt-get; then
    echo "Install your system's equivalents of these Debian packages, then run this again:" >&2
    printf '  %s\n' "${missing[@]}" >&2
    return 1
  fi
  if ((EUID != 0)); then
    if ! has_command sudo; then
      echo "Packages are missing, and there is no sudo. As root, run: apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo "${as_root[@]}")
  fi
  echo "Installing ${missing[*]}"
  # One unreachable source need not stop us: the lists at hand may do.
  "${as_root[@]}" apt-get -qq update || true
  if ! "${as_root[@]}" apt-get -q -y -o DPkg::Lock::Timeout=120 install --no-install-recommends "${missing[@]}"; then
    echo "Installing failed. As root, run: apt-get install ${missing[*]}" >&2
    return 1
  fi
}

has_nvcc() {
  has_command nvcc || [[ -x ${CUDA_HOME:-${CUDA_PATH:-/usr/local/cuda}}/bin/nvcc ]]
}

# fetch_wheel NAME VERSION FOLDER unpacks a Python wheel, for the C++ files in it, unless it is there already.
fetch_wheel() {
  local name=$1 version=$2 folder=$3
  [[ ! -d $folder/${name//-/_}-$version.dist-info ]] || return 0
  echo "Fetching $name $version"
  rm -rf "$folder.partial"
  { python3 -m pip --version >/dev/null 2>&1 || install_packages python3-pip:pip3; } &&
    python3 -m pip install --quiet --disable-pip-version-check --retries 1 --no-deps --no-compile \
      --only-binary :all: --target "$folder.partial" "$name==$version" &&
    rm -rf "$folder" && mv "$folder.partial" "$folder"
}

# NVIDIA ships the headers of cuDNN's front end as a wheel. The CUDA plug-in works without them.
fetch_cudnn_frontend() {
  ! has_nvcc || fetch_wheel nvidia-cudnn-frontend "$CUDNN_FRONTEND_VERSION" build/cudnn-frontend ||
    echo "Going on without it: attention on a GPU will use Strata's own kernels, not cuDNN's." >&2
}

# Debian has no Apache Arrow, whose makers ship its headers and libraries in their wheel.
fetch_arrow() {
  fetch_wheel pyarrow "$ARROW_VERSION" build/arrow ||
    echo "Going on without it: Parquet and Arrow files will be refused." >&2
}

# configure PRESET [CMAKE_OPTION...]. A new build tree is set up for this machine's oldest GPU, if it has one.
configure() {
  local preset=$1 gpu options=()
  shift
  if [[ ! -f build/$preset/CMakeCache.txt ]] && has_command nvidia-smi; then
    gpu=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | sort -n | head -n 1) || true
    if [[ $gpu =~ ^[0-9]+$ ]] && ((gpu >= 80)); then options=("-DSTRATA_CUDA_ARCHITECTURE=$gpu"); fi
  fi
  cmake --preset "$preset" "${options[@]}" "$@"
}

# build PRESET TARGET...
build() {
  cmake --build "build/$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${@:2}"
}

# Installs all that a full release build needs, and configures it with the given CMake options.
prepare_release() {
  install_packages "${BUILD_PACKAGES[@]}"
  fetch_cudnn_frontend
  fetch_arrow
  configure release "$@"
}
