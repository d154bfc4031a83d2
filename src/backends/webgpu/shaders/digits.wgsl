// Prepares x [1, members, rows, inputs] for byte_dot.wgsl. Each piece of 16 inputs becomes integers
// of 23 bits, as a quad of words for each of their three signed bytes, the highest first. A fourth
// quad has their scale, and the sum of the inputs.

fn run(group: u32) {
  let index = unravel(group * THREADS + thread, given.shape);
  if index.x >= given.shape.x { return; }
  let row = x_row(0u, index.y, index.z);
  let first = 4u * index.w;
  let x = mat4x4f(x_quad(row, first), x_quad(row, first + 1u), x_quad(row, first + 2u),
                  x_quad(row, first + 3u));
  let sizes = max(max(abs(x[0]), abs(x[1])), max(abs(x[2]), abs(x[3])));
  let scale = max(greatest(sizes), 1e-30) * 0x1p-22f;
  var digits: array<vec4u, 3>;
  for (var step = 0u; step < 4u; step++) {
    let biased = bitcast<vec4u>(vec4i(round(x[step] / scale)) + 0x808080);
    for (var digit = 0u; digit < 3u; digit++) {
      let bytes = (biased >> vec4u(16u - 8u * digit)) & vec4u(0xffu);
      digits[digit][step] = squeeze(8u, bytes).x ^ 0x80808080u;
    }
  }
  let result = out_row(0u, index.y, index.z);
  for (var digit = 0u; digit < 3u; digit++) { out_set_bits(result, first + digit, digits[digit]); }
  out_set(result, first + 3u, vec4f(scale, dot(x * vec4f(1.0), vec4f(1.0)), 0.0, 0.0));
}
