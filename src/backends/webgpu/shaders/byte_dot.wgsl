// A piece of a GEMV by dot products of packed bytes, for x as digits.wgsl leaves it.

fn dot_bytes(codes: vec4u, digits: u32) -> vec4i {
  return vec4i(dot4I8Packed(codes.x, digits), dot4I8Packed(codes.y, digits),
               dot4I8Packed(codes.z, digits), dot4I8Packed(codes.w, digits));
}

fn signed_levels(piece: Piece, own_step: u32) -> vec4u {
  let codes = block_codes(piece, piece.first_step + own_step);
  if BITS == 8u { return codes; }
  return (codes + 0x01010101u * (128u - ZERO % 128u)) ^ vec4u(0x80808080u);
}

fn dot_piece(piece: Piece, row: u32, first: u32) -> vec4f {
  let levels = array(signed_levels(piece, 0u), signed_levels(piece, 1u), signed_levels(piece, 2u),
                     signed_levels(piece, 3u));
  var sums = vec4f();
  for (var digit = 0u; digit < 3u; digit++) {
    let x = x_bits(row, first + digit);
    sums = 256.0 * sums + vec4f(dot_bytes(levels[0], x.x) + dot_bytes(levels[1], x.y)
                                + dot_bytes(levels[2], x.z) + dot_bytes(levels[3], x.w));
  }
  let totals = x_quad(row, first + 3u);
  return piece.scale * (totals.x * sums) + piece.offset * totals.y;
}
