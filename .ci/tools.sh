# Installs what .ci/run needs, and keeps it between runs.

TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/pollcatch-ci
RELEASED=47bd563
CRAWK=0.7.1
SEMVER_CHECKS=0.47.0
CROSS_RUST=1.94.0
OLDEST_RUST=$(sed -n 's/^rust-version = "\(.*\)"/\1.0/p' Cargo.toml)
NEWEST_RUST=1.96.0
OTHER_TARGETS=(x86_64-pc-windows-msvc aarch64-apple-darwin)

fail() {
  echo "error: $*" >&2
  exit 1
}

# Runs a command that runs tests, and fails if it ran none, as with a filter that matches nothing.
some() {
  local log
  log=$(mktemp)
  "$@" | tee "$log"
  grep -qE '^test result: ok\. [1-9]' "$log" || fail "no test ran in: $*"
  rm "$log"
}

install_packages() {
  local packages=(chromium curl gdb gcc-aarch64-linux-gnu jq libc6-dev-arm64-cross libclang-dev postgresql prometheus qemu-user valgrind)
  command -v mvn >/dev/null || packages+=(maven)
  command -v jfr >/dev/null || packages+=(default-jdk-headless)
  command -v npm >/dev/null || packages+=(npm)
  command -v go >/dev/null || packages+=(golang-go)
  if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
  fi
}

# Prints the path of the makers' x86-64 library of this version, checked against its pinned checksum.
library() {
  local dir=$TOOLS/async-profiler-$1
  local file=$dir/linux-x64/libasyncProfiler.so
  if [ ! -f "$file" ]; then
    rm -rf "$dir" && mkdir -p "$dir"
    (cd "$dir" && mvn --quiet --batch-mode org.apache.maven.plugins:maven-dependency-plugin:3.6.1:unpack \
      -Dartifact="tools.profiler:async-profiler:$1" -DoutputDirectory="$dir" >&2)
  fi
  grep -qx "$1 linux-x64 $(sha256sum <"$file" | cut -d' ' -f1)" vendor/async-profiler/checksums.txt || fail "$file has a wrong checksum"
  echo "$file"
}

# Prints the folder that holds conda-forge's build of MinIO.
minio_folder() {
  [ -x "$TOOLS/minio/bin/minio" ] || micromamba create --yes --quiet --prefix "$TOOLS/minio" --channel conda-forge minio-server >&2
  echo "$TOOLS/minio/bin"
}

# tool CRATE VERSION: prints the path of that crate's program. It is not optimised, which would take longer than it saves.
tool() {
  CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off cargo install --locked --ignore-rust-version --root "$TOOLS/$1" --version "$2" "$1" >&2
  echo "$TOOLS/$1/bin/$1"
}

# Runs Cargo from conda-forge's build of a Rust version, which comes with other targets' libraries too.
conda_cargo() {
  local version=$1 packages=$2
  local prefix=$TOOLS/rust-$version
  shift 2
  if [ "$(cat "$prefix/installed" 2>/dev/null)" != "rust $packages" ]; then
    command -v micromamba >/dev/null || fail "install micromamba"
    # Two steps that run side by side may want the same one.
    mkdir -p "$TOOLS"
    (
      flock 9
      [ "$(cat "$prefix/installed" 2>/dev/null)" = "rust $packages" ] ||
        micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "rust=$version" $packages >&2
      echo "rust $packages" >"$prefix/installed"
    ) 9>"$TOOLS/lock"
  fi
  PATH=$prefix/bin:$PATH CARGO_TARGET_DIR=target/rust-$version CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc cargo "$@"
}

cross_cargo() {
  conda_cargo "$CROSS_RUST" "$(printf "rust-std-%s=$CROSS_RUST " aarch64-unknown-linux-gnu "${OTHER_TARGETS[@]}")" "$@"
}

oldest_cargo() {
  conda_cargo "$OLDEST_RUST" "" "$@"
}

newest_cargo() {
  conda_cargo "$NEWEST_RUST" "" "$@"
}

nightly_cargo() {
  rustup run nightly cargo --version >/dev/null 2>&1 || rustup toolchain install nightly --profile minimal >&2
  CARGO_TARGET_DIR=target/rust-nightly rustup run nightly cargo "$@"
}

# Builds the tests with this name with this Cargo, and prints their path.
test_binary() {
  "$1" test --locked --test "$2" --no-run --message-format json-render-diagnostics "${@:3}" | jq -r 'select(.profile.test).executable // empty'
}
