#!/bin/sh
# Installs a build, then builds and runs the examples against it as an outside project would.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake --install "$1" --prefix "$work/prefix"
cmake -S "$(dirname "$0")/../examples" -B "$work/build" -DCMAKE_PREFIX_PATH="$work/prefix"
cmake --build "$work/build"
test "$("$work/build/paged_decode_c")" = "2.00 5.50"
test "$("$work/build/paged_decode_cpp")" = "2.00 5.50"
"$work/build/generate_c" "$work/absent" 1 2>&1 | grep "config.json"
"$work/build/generate_cpp" "$work/absent" 1 2>&1 | grep "config.json"

# The first release's examples, unchanged. Those in C are compiled against its headers.
released=$(dirname "$0")/released
libraries=$(echo "$work"/prefix/lib*)
link="-L$libraries -Wl,-rpath,$libraries -lfoveal_engine -lfoveal_attention"
for name in generate paged_decode; do
  cc -I"$released/include" "$released/examples/$name.c" $link -o "$work/${name}_c"
  c++ -std=c++20 -I"$work/prefix/include" "$released/examples/$name.cpp" $link -o "$work/${name}_cpp"
done
test "$("$work/paged_decode_c")" = "2.00 5.50"
test "$("$work/paged_decode_cpp")" = "2.00 5.50"
"$1/tests/write_tiny_model" "$work/model"
"$work/build/generate_cpp" "$work/model" 1 >"$work/tokens"
test "$(wc -l <"$work/tokens")" -eq 32
for program in "$work/build/generate_c" "$work/generate_c" "$work/generate_cpp"; do
  "$program" "$work/model" 1 | cmp - "$work/tokens"
done

[ "$(uname)" = Linux ] || exit 0
for function in $(cat "$released"/include/foveal/*.h | grep '^FOVEAL_API' | grep -o 'foveal_[a-z_]*(' | tr -d '('); do
  nm --dynamic --defined-only "$libraries"/libfoveal_*.so | grep -qw "$function" ||
    { echo "the released function $function is gone"; exit 1; }
done
for library in "$work"/prefix/lib*/libfoveal_*.so; do
  symbols=$(nm --dynamic --defined-only "$library")
  if echo "$symbols" | grep -v foveal; then
    echo "$library exports these symbols, which are not foveal's"
    exit 1
  fi
done

# An inline function that a kernel leaves outside its own namespace could be the copy that the linker
# keeps, and then bring that kernel's instructions to processors that lack them.
if find "$1/src" -name '*.o' \( -path '*_avx*' -o -path '*_neon_*' \) -exec nm -C --defined-only {} + |
  grep ' W ' | grep -v 'cpu::\(avx\|neon\)'; then
  echo "these functions must be inlined, or be in the kernel's namespace"
  exit 1
fi
