// The types of elements, and elementary functions. WGSL promises no infinities, so LOWEST stands
// for minus infinity in arithmetic, and the real one is only ever handled as bits.

// In the order of DType.
const FLOAT32 = 0u;
const FLOAT16 = 1u;
const BFLOAT16 = 2u;
const FLOAT8_E4M3 = 3u;
const FLOAT8_E5M2 = 4u;
const BOOL = 5u;
const INT8 = 9u;

// As MaskTile.
const TILE_REMOVED = 0u;
const TILE_MIXED = 1u;
const TILE_ZERO = 2u;

const LOWEST = vec4f(-0x1.fffffep127f);
const MINUS_INFINITY = 0xff800000u;
const ABSENT = 0xffffffffu;
const FOUR = vec4u(0u, 1u, 2u, 3u);

/// The four elements of `width` bits that begin `words`.
fn spread(width: u32, words: vec4u) -> vec4u {
  if width == 32u { return words; }
  if width == 16u { return (words.xxyy >> vec4u(0u, 16u, 0u, 16u)) & vec4u(0xffffu); }
  return (words.xxxx >> (8u * FOUR)) & vec4u(0xffu);
}

fn squeeze(width: u32, bits: vec4u) -> vec4u {
  if width == 32u { return bits; }
  if width == 16u { return vec4u(bits.xz | (bits.yw << vec2u(16u)), 0u, 0u); }
  return vec4u(dot(bits, vec4u(1u) << (8u * FOUR)), 0u, 0u, 0u);
}

fn from_halves(words: vec2u) -> vec4f {
  return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn decode(dtype: u32, bits: vec4u) -> vec4f {
  if dtype == FLOAT32 { return bitcast<vec4f>(bits); }
  if dtype == BFLOAT16 { return bitcast<vec4f>(bits << vec4u(16u)); }
  if dtype == FLOAT16 { return from_halves(squeeze(16u, bits).xy); }
  if dtype == FLOAT8_E5M2 { return from_halves(squeeze(16u, bits << vec4u(8u)).xy); }
  let magnitude = bits & vec4u(0x7fu);
  let normal = bitcast<vec4f>((magnitude + (120u << 3u)) << vec4u(20u));
  let size = select(normal, vec4f(magnitude) * 0x1p-9f, magnitude < vec4u(8u));
  return select(size, -size, bits > vec4u(0x7fu));
}

/// Rounds to nearest even, which pack2x16float does not promise. `largest` is a code.
fn narrow(values: vec4f, exponent_bits: u32, mantissa_bits: u32, largest: u32) -> vec4u {
  let bias = (1u << (exponent_bits - 1u)) - 1u;
  let dropped = 23u - mantissa_bits;
  let bits = bitcast<vec4u>(values);
  let magnitude = bits & vec4u(0x7fffffffu);
  let odd = (magnitude >> vec4u(dropped)) & vec4u(1u);
  var code = (magnitude + odd + ((1u << (dropped - 1u)) - 1u)) >> vec4u(dropped);
  if exponent_bits < 8u {
    let steps = round(min(abs(values), vec4f(1.0)) * f32(1u << (bias - 1u + mantissa_bits)));
    let subnormal = magnitude < vec4u((128u - bias) << 23u);
    code = select(code - ((127u - bias) << mantissa_bits), vec4u(steps), subnormal);
  }
  return min(code, vec4u(largest)) | ((bits >> vec4u(31u)) << vec4u(exponent_bits + mantissa_bits));
}

/// Float8 saturates.
fn encode(dtype: u32, values: vec4f) -> vec4u {
  if dtype == FLOAT32 { return bitcast<vec4u>(values); }
  let exponent_bits = select(select(5u, 4u, dtype == FLOAT8_E4M3), 8u, dtype == BFLOAT16);
  let wide = dtype <= BFLOAT16;
  let largest = select(select(0x7bu, 0x7eu, dtype == FLOAT8_E4M3),
                       select(0x7c00u, 0x7f80u, dtype == BFLOAT16), wide);
  return narrow(values, exponent_bits, select(7u, 15u, wide) - exponent_bits, largest);
}

/// e^x for x <= 0, with no overflow on the way.
fn decay(x: vec4f) -> vec4f {
  return select(exp(max(x, vec4f(-87.0))), vec4f(), x < vec4f(-87.0));
}

/// x * sigmoid(argument)
fn swish(x: vec4f, argument: vec4f) -> vec4f {
  let small = decay(-abs(argument));
  return select(x, x * small, argument < vec4f()) / (1.0 + small);
}

/// (1 + tanh(u)) / 2 is sigmoid(2 u)
fn gelu(x: vec4f) -> vec4f { return swish(x, x * (0.0713548163 * x * x + 1.59576912)); }

/// As on the CPU. Past the clamp, the sigmoid is 0 or 1.
fn exact_gelu(x: vec4f) -> vec4f {
  let s = min(x * x, vec4f(100.0));
  let high = ((3.61124139e-9 * s - 2.66893203e-7) * s + 7.93822518e-6) * s - 1.10480363e-4;
  return swish(x, x * (((high * s - 6.62598328e-5) * s + 0.0726685668) * s + 1.59576843));
}

/// The weight of a score beside the top one. That of a removed key is 0.
fn softmax_weight(score: vec4f, top: vec4f) -> vec4f {
  return select(decay(score - top), vec4f(), score == LOWEST);
}

/// cap * tanh(x / cap). The built-in one may overflow, and is coarse near 0.
fn soft_cap(x: vec4f, cap: f32) -> vec4f {
  let ratio = abs(x) / cap;
  let square = ratio * ratio;
  let series = (((-0.005717045 * square + 0.020650587) * square - 0.053743498) * square
                + 0.13331491) * square - 0.33333284;
  let small = decay(-2.0 * ratio);
  let far = cap - cap * (2.0 * small / (1.0 + small));
  return select(x * square * series + x, sign(x) * far, ratio > vec4f(0.625));
}

fn lowest_bits(dtype: u32) -> u32 {
  return select(select(0xfbffu, 0xff7fu, dtype == BFLOAT16), 0xff7fffffu, dtype == FLOAT32);
}

/// Which elements of a mask remove their key: false, or the lowest finite number and below.
fn removes(dtype: u32, bits: vec4u) -> vec4<bool> {
  if dtype == BOOL { return bits == vec4u(); }
  return bits >= vec4u(lowest_bits(dtype));
}

/// What the other elements add to their scores.
fn bias_of(dtype: u32, bits: vec4u) -> vec4f {
  if dtype == BOOL { return vec4f(); }
  return decode(dtype, select(bits, vec4u(), removes(dtype, bits)));
}

fn greatest(four: vec4f) -> f32 { return max(max(four.x, four.y), max(four.z, four.w)); }

fn outer(column: vec4f, row: vec4f) -> mat4x4f {
  return mat4x4f(column * row.x, column * row.y, column * row.z, column * row.w);
}

/// The `number`th index into `shape`, in row-major order. Past the last, x is shape.x or more.
fn unravel(number: u32, shape: vec4u) -> vec4u {
  let row = number / shape.w;
  let matrix = row / shape.z;
  return vec4u(matrix / shape.y, matrix % shape.y, row % shape.z, number % shape.w);
}

fn table_words(places: vec4u) -> vec4u {
  return vec4u(table[places.x], table[places.y], table[places.z], table[places.w]);
}

/// A quad is four features in a row.
fn quads_of(features: u32) -> u32 { return (features + 3u) / 4u; }
