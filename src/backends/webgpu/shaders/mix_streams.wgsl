// As ModelBackend::mix_streams, with a thread for a quad of every stream. If it ADDS, `source` is
// what is added, and the streams are in `out`.

fn weight(token: u32, row: u32, column: u32) -> f32 {
  return bitcast<f32>(weights_element(weights_row(0u, token, row) + column));
}

fn run(group: u32) {
  let index = unravel(group * THREADS + thread, given.shape);
  if index.x >= given.shape.x { return; }
  let token = index.y;
  var values: array<vec4f, STREAMS>;
  for (var each = 0u; each < STREAMS; each++) {
    if ADDS {
      values[each] = out_quad(out_row(0u, token, each), index.w);
    } else {
      values[each] = source_quad(source_row(0u, token, each), index.w);
    }
  }
  for (var row = 0u; row < given.rows; row++) {
    var sum = vec4f();
    if ADDS { sum = weight(token, row, STREAMS) * source_quad(source_row(0u, 0u, token), index.w); }
    for (var each = 0u; each < STREAMS; each++) { sum += weight(token, row, each) * values[each]; }
    out_set(out_row(0u, token, row), index.w, sum);
  }
}
