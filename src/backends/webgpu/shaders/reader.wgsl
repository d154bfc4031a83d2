// Reads an operand of four axes. Each operand gets a copy of this, under its own name.
//
// Places count elements from the start of the binding, modulo 2^32, so strides may be negative.
// If the operand is packed, each of its quads is one aligned load.

fn NAME_row(x: u32, y: u32, z: u32) -> u32 {
  return given.NAME_first + dot(vec3u(x, y, z), given.NAME_strides.xyz);
}

fn NAME_element(place: u32) -> u32 {
  if NAME_PACKED { return spread(NAME_WIDTH, NAME_load(place / 4u))[place % 4u]; }
  const IN_WORD = 32u / NAME_WIDTH;
  let word = NAME_load(place / IN_WORD).x;
  return (word >> (place % IN_WORD * NAME_WIDTH)) & (0xffffffffu >> (32u - NAME_WIDTH));
}

fn NAME_elements(places: vec4u) -> vec4u {
  return vec4u(NAME_element(places.x), NAME_element(places.y), NAME_element(places.z),
               NAME_element(places.w));
}

/// Any four features of a row. Those past its end repeat the last.
fn NAME_gather(row: u32, features: vec4u) -> vec4u {
  return NAME_elements(row + min(features, vec4u(given.NAME_size - 1u)) * given.NAME_strides.w);
}

/// Features past the end of the row are zero.
fn NAME_bits(row: u32, quad: u32) -> vec4u {
  let size = given.NAME_size;
  if NAME_PACKED {
    let words = NAME_load(row / 4u + min(quad, size / 4u - 1u));
    return spread(NAME_WIDTH, select(vec4u(), words, quad < size / 4u));
  }
  let features = 4u * quad + FOUR;
  return select(vec4u(), NAME_gather(row, features), features < vec4u(size));
}

/// The word of a quad's scale, in an int8 row of the KV cache. See core/cache_rows.hpp.
fn NAME_scale_at(row: u32, quad: u32) -> u32 {
  let size = given.NAME_size;
  return row / 4u + (size + 15u) / 16u * 4u + min(quad / 8u, (size - 1u) / 32u);
}

fn NAME_quad(row: u32, quad: u32) -> vec4f {
  let bits = NAME_bits(row, quad);
  if NAME_TYPE != INT8 { return decode(NAME_TYPE, bits); }
  return (vec4f(bits ^ vec4u(128u)) - 128.0) * bitcast<f32>(NAME_load(NAME_scale_at(row, quad)).x);
}
