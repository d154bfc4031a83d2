// For a few rows, where reading the weights is the cost. A team takes one strip of one row, and its
// threads the pieces in turn. Levels are multiplied as they are, and scaled once for each piece.

const ROWS = 1u;
const STRIPS = THREADS / TEAM;

fn multiply(job: Job, band: u32, first_strip: u32) {
  let strip = first_strip + thread / TEAM;
  let row = input_row(job, 0u);
  var sums = vec4f();
  for (var number = thread % TEAM; number < 2u * given.units; number += TEAM) {
    let piece = read_piece(band, min(strip, given.strips - 1u), number);
    let x = mat4x4f(x_quad(row, 4u * number), x_quad(row, 4u * number + 1u),
                    x_quad(row, 4u * number + 2u), x_quad(row, 4u * number + 3u));
    sums += piece.scale * (read_levels(piece, 0u) * x[0] + read_levels(piece, 1u) * x[1]
                           + read_levels(piece, 2u) * x[2] + read_levels(piece, 3u) * x[3]);
    if OFFSETS { sums += piece.offset * dot(x * vec4f(1.0), vec4f(1.0)); }
  }
  sums = team_sum(sums);
  if thread % TEAM == 0u { finish(job, 0u, strip, sums); }
}
