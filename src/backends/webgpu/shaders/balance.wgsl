// As ModelBackend::balance_streams, a token to a thread.

var<private> mixing: array<f32, STREAMS * STREAMS>;  // [from][to]

fn logit(token: u32, index: u32) -> f32 {
  let raw = bitcast<f32>(logits_element(logits_row(0u, 0u, token) + index));
  let factor = bitcast<f32>(affine_element(affine_row(0u, 0u, 0u) + index));
  return raw * factor + bitcast<f32>(affine_element(affine_row(0u, 0u, 1u) + index));
}

fn sigmoid(x: f32) -> f32 { return swish(vec4f(1.0), vec4f(x)).x; }

fn put(token: u32, row: u32, column: u32, value: f32) {
  out_set_element(out_row(0u, token, row) + column, bitcast<u32>(value));
}

fn run(group: u32) {
  let token = group * THREADS + thread;
  if token >= given.tokens { return; }
  for (var each = 0u; each < STREAMS; each++) {
    put(token, 0u, each, sigmoid(logit(token, each)) + given.epsilon);
  }
  if given.logits_size == STREAMS { return; }
  for (var line = 0u; line < STREAMS; line++) {
    put(token, line + 1u, STREAMS, 2.0 * sigmoid(logit(token, STREAMS + line)));
    let first = line * STREAMS;
    var top = LOWEST.x;
    for (var each = first; each < first + STREAMS; each++) {
      mixing[each] = logit(token, 2u * STREAMS + each);
      top = max(top, mixing[each]);
    }
    var sum = 0.0;
    for (var each = first; each < first + STREAMS; each++) {
      mixing[each] = decay(vec4f(mixing[each] - top)).x;
      sum += mixing[each];
    }
    for (var each = first; each < first + STREAMS; each++) {
      mixing[each] = mixing[each] / sum + given.epsilon;
    }
  }
  for (var turn = 1u; turn < 2u * given.iterations; turn++) {
    let steps = select(vec2u(STREAMS, 1u), vec2u(1u, STREAMS), turn % 2u == 1u);
    for (var line = 0u; line < STREAMS; line++) {
      var sum = given.epsilon;
      for (var each = 0u; each < STREAMS; each++) { sum += mixing[dot(steps, vec2u(line, each))]; }
      for (var each = 0u; each < STREAMS; each++) { mixing[dot(steps, vec2u(line, each))] /= sum; }
    }
  }
  for (var each = 0u; each < STREAMS * STREAMS; each++) {
    put(token, each % STREAMS + 1u, each / STREAMS, mixing[each]);
  }
}
