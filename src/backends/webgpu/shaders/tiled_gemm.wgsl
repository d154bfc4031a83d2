// For many rows: each unit of 32 inputs is decoded once into workgroup memory, a step to a thread.
// A thread then sums four rows for one strip.

const ROWS = 32u;
const STRIPS = 16u;

var<workgroup> decoded: array<mat4x4f, 8u * STRIPS>;  // [step][strip]
var<workgroup> inputs: array<vec4f, 8u * ROWS>;       // [row][step]

fn multiply(job: Job, band: u32, first_strip: u32) {
  let step = thread % 8u;
  let loaded = thread / 8u;  // a strip, and a row in each half
  let strip = min(first_strip + loaded, given.strips - 1u);
  let rows = vec2u(input_row(job, loaded), input_row(job, loaded + ROWS / 2u));
  let own_strip = thread % STRIPS;
  let own_row = thread / STRIPS * 4u;
  var sums = mat4x4f();  // a column for each row
  for (var unit = 0u; unit < given.units; unit++) {
    decoded[step * STRIPS + loaded] = read_weights(band, strip, 8u * unit + step);
    inputs[thread] = x_quad(rows.x, 8u * unit + step);
    inputs[thread + THREADS] = x_quad(rows.y, 8u * unit + step);
    workgroupBarrier();
    for (var each = 0u; each < 8u; each++) {
      let at = 8u * own_row + each;
      sums += decoded[each * STRIPS + own_strip]
              * mat4x4f(inputs[at], inputs[at + 8u], inputs[at + 16u], inputs[at + 24u]);
    }
    workgroupBarrier();
  }
  for (var row = 0u; row < 4u; row++) {
    finish(job, own_row + row, first_strip + own_strip, sums[0]);
    sums = mat4x4f(sums[1], sums[2], sums[3], sums[0]);
  }
}
