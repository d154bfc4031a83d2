// A piece of a GEMV in float32. Levels are multiplied as they are, and scaled once.

fn dot_piece(piece: Piece, row: u32, first: u32) -> vec4f {
  let x = mat4x4f(x_quad(row, first), x_quad(row, first + 1u), x_quad(row, first + 2u),
                  x_quad(row, first + 3u));
  let sums = piece.scale * (read_levels(piece, 0u) * x[0] + read_levels(piece, 1u) * x[1]
                            + read_levels(piece, 2u) * x[2] + read_levels(piece, 3u) * x[3]);
  if OFFSETS { return sums + piece.offset * dot(x * vec4f(1.0), vec4f(1.0)); }
  return sums;
}
