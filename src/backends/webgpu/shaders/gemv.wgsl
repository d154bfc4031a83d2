// For a few rows, where reading the weights is the cost. A team takes one strip of one row, and its
// threads the pieces in turn. float_dot.wgsl or byte_dot.wgsl supplies dot_piece().

const ROWS = 1u;
const STRIPS = THREADS / TEAM;

fn multiply(job: Job, band: u32, first_strip: u32) {
  let strip = first_strip + thread / TEAM;
  let row = input_row(job, 0u);
  var sums = vec4f();
  for (var number = thread % TEAM; number < 2u * given.units; number += TEAM) {
    sums += dot_piece(read_piece(band, min(strip, given.strips - 1u), number), row, 4u * number);
  }
  sums = team_sum(sums);
  if thread % TEAM == 0u { finish(job, 0u, strip, sums); }
}
