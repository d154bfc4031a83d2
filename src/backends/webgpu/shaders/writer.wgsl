// Writes an operand; see reader.wgsl. Unless it is packed, a narrow element may share its word with
// another thread's, and NAME_put is atomic.

fn NAME_set_element(place: u32, bits: u32) {
  const IN_WORD = 32u / NAME_WIDTH;
  let shift = place % IN_WORD * NAME_WIDTH;
  NAME_put(place / IN_WORD, vec4u(bits << shift), (0xffffffffu >> (32u - NAME_WIDTH)) << shift);
}

/// Features past the end of the row are dropped.
fn NAME_set_bits(row: u32, quad: u32, bits: vec4u) {
  let end = min(4u * quad + 4u, given.NAME_size);
  if !NAME_PACKED {
    for (var feature = 4u * quad; feature < end; feature++) {
      NAME_set_element(row + feature * given.NAME_strides.w, bits[feature % 4u]);
    }
  } else if 4u * quad < end {
    NAME_put(row / 4u + quad, squeeze(NAME_WIDTH, bits), 0xffffffffu);
  }
}

fn NAME_set(row: u32, quad: u32, values: vec4f) {
  NAME_set_bits(row, quad, encode(NAME_TYPE, values));
}
