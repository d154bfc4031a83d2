// As ModelBackend::convolve, a quad to a thread.

fn input(source: u32, quad: u32) -> vec4f {
  let row = source / 4u;
  switch source % 4u {
    case 1u: { return x_quad(x_row(0u, 0u, row), quad); }
    case 2u: { return recent_quad(recent_row(0u, 0u, row), quad); }
    case 3u: { return tails_quad(tails_row(0u, 0u, row), quad); }
    default: { return vec4f(); }
  }
}

fn run(group: u32) {
  let index = unravel(group * THREADS + thread, given.shape);
  if index.x >= given.shape.x { return; }
  let taps = given.links_size - 2u;
  let link = links_row(0u, 0u, index.z);
  let recent = links_element(link + taps);
  let tail = links_element(link + taps + 1u);
  var sum = weights_quad(weights_row(0u, 0u, taps), index.w);
  for (var tap = 0u; tap < taps; tap++) {
    let value = input(links_element(link + tap), index.w);
    sum += value * weights_quad(weights_row(0u, 0u, tap), index.w);
    if tail != ABSENT && tap > 0u { tails_set(tails_row(0u, 0u, tail + tap - 1u), index.w, value); }
    if recent != ABSENT && tap == taps - 1u { recent_set(recent_row(0u, 0u, recent), index.w, value); }
  }
  out_set(out_row(0u, 0u, index.z), index.w, select(sum, swish(sum, sum), SILU));
}
